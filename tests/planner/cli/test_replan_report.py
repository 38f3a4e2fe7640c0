import pytest

import meshplan
from meshplan.planner.cli.replan import _print_report


def plan(**layout):
    job = {
        "model": "gpt2",
        "cluster": {"gpu": "h100", "num_gpus": 2},
        "train": {"seq_len": 1024, "global_batch_size": 8},
        "layout": {"pp": 2, **layout},
    }
    return meshplan.estimate(job).model_dump(mode="json") | {"plan_id": 1}


@pytest.mark.parametrize(
    ("change", "said"),
    [({"stage_layers": [7, 5]}, "has changed its stage_layers."), ({"micro_batch_size": 2}, "has changed.")],
)
def test_a_change_that_the_table_hides_is_named(capsys, change, said):
    plans = {"old_best": plan(), "new_best": plan(**change), "best_changed": True, "old_best_step_time_now_s": 1.0}
    _print_report({"name": "gpt2", "search_id": 1, "new_search_id": 2, **plans})
    assert said in capsys.readouterr().out
