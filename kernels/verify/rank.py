"""Runs the train.py of the current folder as rank 0, with its training loop replaced by a measured one."""

import importlib
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..device import resolve_device
from ..extra import torch
from ..profiler.records import device_fields
from .peers import stand_in_for_peers
from .run import DONE_MARK, PROGRESS_MARK, RESULT_FILE, Progress, RankResult
from .steps import MAX_MICRO_BATCHES, Measurement

PACKAGES = ("transformers", "accelerate", "deepspeed", "peft", "bitsandbytes", "torchao", "fla", "mamba_ssm")
# Random layers add much the same vector to every token. Unless embeddings outweigh it, all tokens pick one expert.
MOE_EMBEDDING_FACTOR = 500


def measure_folder(folder: Path, device: torch.device, progress: Progress) -> RankResult:
    """It edits the folder, and leaves this process fit for nothing else."""
    plan = json.loads((folder / "plan.json").read_text())
    has_deepspeed = (folder / "ds_config.json").exists()
    _shorten_step(folder, plan, has_deepspeed)
    _claim_rank_0(device, plan["ranks"])
    result = RankResult(device_fields(device))
    stand_in_for_peers(plan["ranks"], device, gathers_hold_weights=has_deepspeed and plan["zero"] < 3)
    sys.path.insert(0, str(folder))
    script: Any = importlib.import_module("train")
    if has_deepspeed:
        script.deepspeed.init_distributed(dist_backend="fake", dist_init_required=False)
    measurement = Measurement(result, device, plan["micro_batches"], progress)
    batches, new_model = script.batches, script.training.new_model
    script.batches = lambda *arguments: measurement.clocked(batches(*arguments))
    script.training.new_model = lambda dtype: _routing_evenly(new_model(dtype))
    script.training.train = lambda step, _device: measurement.train(step)
    try:
        script.main()
    except torch.OutOfMemoryError:
        result.compute_time_s = None
    else:
        result.oom_in_step = None
    used = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    result.device["software"] |= {name: version for name, version in used.items() if version}
    return result


def _shorten_step(folder: Path, plan: dict[str, Any], has_deepspeed: bool) -> None:
    count = min(plan["micro_batches"], MAX_MICRO_BATCHES)
    (folder / "plan.json").write_text(json.dumps(plan | {"micro_batches": count}))
    if has_deepspeed:
        config = json.loads((folder / "ds_config.json").read_text()) | {"gradient_accumulation_steps": count}
        config.pop("train_batch_size", None)
        (folder / "ds_config.json").write_text(json.dumps(config))


def _claim_rank_0(device: torch.device, ranks: int) -> None:
    """What a launcher would have set. Nothing listens at the address."""
    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), LOCAL_RANK=str(device.index or 0), MASTER_ADDR="127.0.0.1")
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    else:
        os.environ["ACCELERATE_USE_CPU"] = "true"


def _routing_evenly(model: Any) -> Any:
    if any("experts" in name for name, _ in model.named_parameters()):
        model.get_input_embeddings().register_forward_hook(lambda _module, _ids, rows: rows * MOE_EMBEDDING_FACTOR)
    return model


def _report(*progress: Any) -> None:
    print(PROGRESS_MARK + json.dumps(progress), flush=True)


if __name__ == "__main__":
    Path(RESULT_FILE).write_text(json.dumps(asdict(measure_folder(Path.cwd(), resolve_device(sys.argv[1]), _report))))
    print(DONE_MARK, flush=True)
    os._exit(0)  # the frameworks' exit handlers take seconds, and expect peers
