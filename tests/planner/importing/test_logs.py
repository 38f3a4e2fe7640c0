"""Logs as they are kept, to a job and its measurement."""
# ruff: noqa: E501 (a sample reads best on one line)

import gzip
import random
import statistics
import tracemalloc

import pytest

import meshplan
from meshplan.planner.importing.imported import IncompleteError
from meshplan.planner.importing.logs.scan import Scan
from meshplan.planner.importing.logs.steps import Steps, median
from meshplan.planner.importing.run import import_texts

ARGUMENTS = {
    **{"num_layers": 4, "hidden_size": 512, "ffn_hidden_size": 1536, "num_attention_heads": 8, "swiglu": True},
    **{"num_query_groups": 1, "group_query_attention": False, "position_embedding_type": "rope", "vocab_size": None},
    **{"seq_length": 1024, "micro_batch_size": 2, "global_batch_size": 32, "world_size": 8, "bf16": True, "fp8": None},
    **{"tensor_model_parallel_size": 2, "attention_backend": "AttnBackend.auto", "add_bias_linear": False},
    **{"exp_avg_dtype": "torch.float32", "cp_comm_type": ["p2p"], "deterministic_mode": True, "ddp_bucket_size": None},
}
WHOLE_JOB = {"model": "llama-3.2-1b", "cluster.num_gpus": 8, "train.seq_len": 1024, "train.global_batch_size": 32}
OUT_OF_MEMORY = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 79.11 GiB\n"  # fmt: skip


def dump(**changes):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in (ARGUMENTS | changes).items()]
    ends = ["-" * 24 + " arguments " + "-" * 24, "-" * 20 + " end of arguments " + "-" * 21]
    return "\n".join([ends[0], *lines, ends[1], " > padded vocab (size: 1000) with 24 dummy tokens", ""])


def iterations(times_ms, first=1, every=1, batch=32):
    line = (
        " iteration {:8d}/ 9000 | consumed samples: 1 | elapsed time per iteration (ms): {} | global batch size: {} |\n"
    )
    return "".join(line.format(first + at * every, ms, batch) for at, ms in enumerate(times_ms))


def memory(rank, allocated, reserved):
    figures = f"allocated: 1.0 | max allocated: {allocated} | reserved: 1.0 | max reserved: {reserved}"
    return f"[Rank {rank}] (after 2 iterations) memory (MB) | {figures}"


def read(*texts, **given):
    return import_texts([(f"{at}.txt", text) for at, text in enumerate(texts)], {"cluster.gpu": "h100"} | given)


RUN = dump() + memory(0, 2048, 4096) + memory(1, 3072, 3584) + "\n" + iterations([9000, 5000, 3000, 110, 100, 900, 105])


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True))


def cut_by_srun(text):
    draw, lines = random.Random(0), []
    for line in prefixed("[default0]:")(text).splitlines():
        at = draw.randrange(1, len(line)) if ".." in line else len(line)
        lines += filter(None, (line[:at], line[at:]))
    return "".join(f"0: {line}\n" for line in lines)


KEPT = {
    "plain": str,
    "srun": prefixed(" 7: "),
    "two prefixes": prefixed("0: [default0]:"),
    "dated": prefixed("2026-01-02T03:04:05Z node-1: "),
    "colours": lambda text: text.replace(" 2", " \x1b[32m2").replace("\n", "\x1b[0m\r\n"),
    "repeated by ranks": lambda text: "".join(line * 2 for line in text.splitlines(True)),
    "cut by srun": cut_by_srun,
    "no heading": lambda text: text.partition("\n")[2],
}


@pytest.mark.parametrize("form", KEPT)
def test_a_megatron_log_reads_alike_however_it_was_kept(form):
    run = read(KEPT[form](RUN))
    assert run.to_json()["measured"] == {"step_time_s": 0.1075, "peak_allocated_gib": 3.0, "peak_reserved_gib": 4.0}
    job = run.load()
    assert (job.model.mlp_size, job.model.vocab_size, job.model.attention.num_kv_heads) == (1536, 1000, 8)
    assert (job.layout.dp, job.layout.tp, job.train.precision) == ((4,), (2,), "bf16")
    assert run.job == read(RUN).job and run.unmodelled == ("--deterministic-mode",)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (RUN + dump() + iterations([9000, 8000, 7000, 200, 200, 200, 200, 200], first=8), 0.2),  # resumed
        (RUN + dump(micro_batch_size=4) + iterations([9, 9, 9, 50]), 0.05),  # another run
        (dump() + iterations([900, 100, 120], first=10, every=10), 0.11),  # only the first line has the warm-up
        (dump() + iterations([10] * 9, batch=16) + iterations([20], first=10), 0.02),  # the batch ramps up
        (dump() + iterations([900, 300]), 0.3),
        (dump() + OUT_OF_MEMORY + RUN, 0.1075),
        (iterations([100, 300, 200], first=500), 0.2),  # from the middle of a run
        ("iteration= 7/ 9 | consumed_samples= 1 | elapsed_time_per_iteration_ms=250.0 | global_batch_size= 32 |", 0.25),
        ("".join(f"global_step: {at} | train_step_timing in s: {9 if at < 3 else 2}\n" for at in range(5)), 2),
        ("step 9 | loss 2.3456 | step_time_s 0.1234 | peak_allocated_gib 0.00 | peak_reserved_gib 0.00", 0.1234),
        ("iteration: 9 / 20 | consumed_tokens: 1M | elapsed_time_per_iteration_ms: 1.5K | tokens_per_sec: 1", 1.5),
        ("step: 20  loss: 1.0  memory: 1.00GiB(2%)  tps: 2,048\nvalidate step: 30  loss: 1  memory: 1GiB  tps: 1", 2),
    ],
)
def test_the_median_step_leaves_out_each_starts_warm_up(text, seconds):
    measured = read(text, **WHOLE_JOB).measured
    assert (measured.step_time_s, measured.oom) == (seconds, False)


def test_running_out_of_memory_is_a_measurement():
    run = read(dump(), OUT_OF_MEMORY)
    assert run.to_json()["measured"] == {"oom": True}
    assert any("asked for 2.00 GiB, the GPU has 79.11 GiB" in note for note in run.notes)


def test_a_log_wins_over_its_script_and_a_flag_over_the_log():
    script = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size 4 --seq-length 1024"
    run = read(script, RUN)
    assert run.job["layout"]["micro_batch_size"] == 2 and any("which is what ran" in note for note in run.notes)
    assert read(RUN, **{"layout.tp": "2", "train.seq_len": "1k"}).measured
    changed = read(RUN, **{"layout.tp": "1"})
    assert (changed.job["layout"]["dp"], changed.measured) == (8, None)


def test_a_part_of_a_log_gives_its_layout_by_the_footprint():
    text = (
        "Total number of parameters in billions: 6.74\nNumber of parameters in most loaded shard in billions: 0.8751\n"
        "Number of parameters in other shards in billions: 0.8096\nNumber of in-flight microbatches: 4\n"
        f"Theoretical memory footprints: weight and optimizer={0.8751e9 * 9 / 2**20:.2f} MB\n{memory(0, 1, 1)}"
    )
    with pytest.raises(IncompleteError, match="missing --model, --seq-len, --global-batch-size") as raised:
        read(text)
    job = raised.value.partial.job
    assert (job["cluster"]["num_gpus"], job["layout"]) == (32, {"tp": 2, "pp": 4, "zero": 1})


def test_a_script_of_an_unknown_program_still_gives_its_gpus():
    run = read(
        "torchrun --nnodes 2 --nproc_per_node 8 ours.py", iterations([1] * 5), model="gpt2", **{"train.seq_len": 64}
    )
    assert run.job["cluster"]["num_gpus"] == 16


def test_a_log_may_echo_its_command():
    command = "+ torchrun --nproc_per_node 4 pretrain_gpt.py --seq-length 512 --micro-batch-size 8 --bf16\n"
    run = read(command + OUT_OF_MEMORY, model="gpt2")
    assert (run.job["train"]["global_batch_size"], run.measured.oom) == (32, True)


def test_torchtitan_without_a_dump():
    lines = [
        "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]",
        "Building llama3 mine with TransformerModelArgs(dim=512, n_layers=4, n_heads=8, vocab_size=900, multiple_of=256)",
        "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.10GiB memory",
        "Applied full activation checkpointing to the model",
        "Compiling each TransformerBlock with torch.compile",
        "Trainer is initialized with local batch size 2, global batch size 8, sequence length 4096, total steps 9",
        "Training starts at step 1",
        *(f"\x1b[31mstep: {at:2}  \x1b[32mloss: 1.0  memory: 9.{at}GiB(9%)  tps: {at * 512:,}" for at in (1, 16)),
    ]
    run = import_texts([("a", "".join(f"[rank0]:[titan] 2025-05-01 10:00:00,1 - INFO - {line}\n" for line in lines))])
    job = run.load()
    assert (job.layout.dp, job.layout.tp, job.layout.zero, job.layout.recompute) == ((4,), (2,), (3,), ("full",))
    assert (job.cluster.gpus[0].name, job.software.compiled, job.software.year) == ("H100_80G_SXM", True, 2025)
    assert (job.model.mlp_size, run.measured.step_time_s, run.measured.peak_reserved_gib) == (1536, 0.5, 9.16)


@pytest.mark.slow
def test_the_trainers_own_lines_and_bar():
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        "x", per_device_train_batch_size=2, gradient_checkpointing=True, use_cpu=True, bf16=True
    )
    config = transformers.LlamaConfig(hidden_size=512, num_hidden_layers=2, num_attention_heads=8)
    text = (
        f"Training/evaluation parameters {arguments}\n[INFO|configuration_utils.py:1] Model config {config}\n"
        "Loading checkpoint shards: 50%|#| 5/10 [00:09<00:09, 9.00s/it]\n"
        "Creating torch.bfloat16 ZeRO stage 2 optimizer\n***** Running training *****\n"
        "  Instantaneous batch size per device = 2\n  Gradient Accumulation steps = 1\n"
        "  Total train batch size (w. parallel, distributed & accumulation) = 16\n"
        + "".join(f"\r  1%|#| {at}/100 [00:01<00:09,  {1 if at < 4 else 4}.00it/s]{{'loss': 1}}" for at in range(1, 6))
        + "".join(f"\r  1%|#| {at}/20 [00:01<00:09,  9.00it/s]" for at in range(1, 20))
    )
    run = read(text, **{"train.seq_len": 512})
    job = run.load()
    assert (job.software.framework, job.layout.zero, job.layout.recompute) == ("deepspeed", (2,), ("full",))
    assert (job.cluster.num_gpus, job.model.num_layers, run.measured.step_time_s) == ((8,), 2, 0.25)


def test_a_long_compressed_log_with_its_run_far_down(tmp_path):
    (path := tmp_path / "kept").write_bytes(gzip.compress(b"NCCL INFO \xff\0 ring\n" * 14_540 + RUN.encode()))
    assert meshplan.import_run(path, {"cluster.gpu": "h100"}).to_json()["job"] == read(RUN).job


def test_the_median_is_kept_in_bounded_memory():
    draw, steps = random.Random(0), Steps()
    values = [draw.uniform(1, 2) for _ in range(50_000)]
    for at, value in enumerate(values, 100):
        steps.add(at, value)
    assert len(steps.counts) <= 20_000
    assert median(steps.counts) == pytest.approx(statistics.median(values), rel=1e-4)


def test_a_scan_holds_no_more_of_a_longer_log():
    def held_bytes(blocks):
        tracemalloc.start()
        scan = Scan(RUN + "noise\n" * 2000 for _ in range(blocks))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert scan.arguments
        return held

    assert held_bytes(40) < held_bytes(4) + 100_000  # the further blocks have 500,000 characters
