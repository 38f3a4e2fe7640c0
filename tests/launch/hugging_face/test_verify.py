"""`verify` runs rank 0 of a launch folder alone. Here it does so on the CPU."""

import json
import math

import pytest

from meshplan.kernels.verify.run import run_rank


def alone(folder, forked):
    run = forked(folder, "alone.py", ranks=1)
    assert run.ended_well, run.log[-6000:]
    return json.loads((folder.path / "result.json").read_text()), run.ranks[0]


@pytest.mark.parametrize(
    ("framework", "settings"),
    [
        ("transformers", {"zero": 0}),
        ("transformers", {"zero": 3, "shard_size": 2, "recompute": "full"}),
        ("deepspeed", {"zero": 2, "offload": {"optimizer": True}}),
        ("deepspeed", {"zero": 3, "cp": 2}),
    ],
    ids=str,
)
def test_a_rank_trains_its_share_alone(tiny_folder, forked, framework, settings):
    folder = tiny_folder(framework, "llama", 8, global_batch_size=160, **settings)
    (result, rank), layout = alone(folder, forked), folder.estimate.layout
    assert rank["optimized"] == pytest.approx(rank["all_parameters"] / (layout.shard_size if layout.zero else 1), abs=8)
    assert len(rank["batches"]) == 3 * 5  # three of its many micro-batches, in five steps
    assert result["loss"] == pytest.approx(math.log(256), rel=0.05)  # nothing came from an unfilled buffer
    assert result["oom_in_step"] is None and result["compute_time_s"] > 0


def test_every_expert_gets_tokens_though_rank_0_holds_one_router_row(tiny_folder, forked):
    _, rank = alone(tiny_folder("transformers", "mixtral", 16, zero=3, seq_len=128), forked)
    assert min(rank["expert_loads"]) > 0.3 * sum(rank["expert_loads"]) / 4


def test_running_out_of_memory_in_the_second_step_is_a_result(tiny_folder):
    folder = tiny_folder("transformers", "llama", 2, zero=3)
    with (folder.path / "optimizers.py").open("a") as script:
        script.write("\nERRORS = [torch.OutOfMemoryError, None]\n")
        script.write("def clip_gradients(model):\n    if error := ERRORS.pop():\n        raise error\n")
    phases = []
    result = run_rank(folder.path, "cpu", lambda *progress: phases.append(progress))
    assert (result.oom_in_step, result.compute_time_s, phases[-1]) == (2, None, ("training steps", 1, 5))
