"""Imports a framework once, then forks the ranks of each request on stdin. It answers whether all ended well."""

import faulthandler
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import stand_ins

TIME_LIMIT_S = 120
FRAMEWORK = sys.argv[1]
PRELOADED = (
    "observer",
    "peft",
    "bitsandbytes",
    "torch.distributed.tensor.experimental",
    "accelerate.commands.launch",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def launcher_environment(port):
    """What `accelerate launch` makes of the folder's config: the ranks' variables, and how many there are."""
    from accelerate.commands import launch

    given = ["--config_file", "accelerate.yaml", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    arguments, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args([*given, "train.py"]))
    if arguments.use_fsdp or arguments.multi_gpu:
        launch.prepare_multi_gpu_env.__globals__["is_port_in_use"] = lambda port: False  # rank 0 may listen already
        return launch.prepare_multi_gpu_env(arguments), arguments.num_processes
    return launch.prepare_simple_launcher_cmd_env(arguments)[1], None


def run_rank(rank, folder, ranks, script, environment):
    faulthandler.dump_traceback_later(TIME_LIMIT_S, exit=True)
    os.chdir(folder)
    log = os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(environment)
    if FRAMEWORK == "accelerate":
        variables, ranks = launcher_environment(environment["MASTER_PORT"])
        os.environ.update(variables)
    if ranks:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    getattr(stand_ins, f"for_{FRAMEWORK}")()
    stand_ins.for_inductor()
    sys.path.insert(0, folder)
    observer = importlib.import_module("observer").Observer()
    runpy.run_path(str(Path(folder, script)), run_name="__main__")
    observer.save()


def fork(rank, request):
    if pid := os.fork():
        return pid
    status = 1
    try:
        run_rank(rank, **request)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def serve(answers):
    for line in sys.stdin:
        request = json.loads(line)
        running, well = {fork(rank, request) for rank in range(request["ranks"])}, True
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if status and well:  # the others would wait for it
                well = False
                for other in running:
                    os.kill(other, signal.SIGKILL)
        print(json.dumps(well), file=answers, flush=True)


with os.fdopen(os.dup(1), "w") as answers:
    os.dup2(2, 1)
    getattr(stand_ins, f"for_{FRAMEWORK}")()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each of a rank's collections would walk, and so copy, all that was imported
    serve(answers)
