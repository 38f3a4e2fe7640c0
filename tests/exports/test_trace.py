import json
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.estimates.estimate import estimate_layout

LAYOUTS = [{"tp": 2}, {"pp": 4, "tp": 4}, {"pp": 4, "vpp": 2}, {"pp": 4, "schedule": "zbv"}]


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def traced(request, exported):
    workload, layout, export = exported("trace", "llama-3.1-8b", 32, request.param)
    return workload, layout, json.loads(export.text)["traceEvents"]


def test_every_stage_runs_every_pass_once(traced):
    _, layout, events = traced
    forwards = [event for event in events if event.get("cat") == "forward"]
    passes = Counter((event["pid"], event["args"]["chunk"], event["args"]["micro_batch"]) for event in forwards)
    assert set(passes.values()) == {1}
    assert len(passes) == layout.pp * layout.vpp * 256 // layout.dp


def test_it_lasts_as_long_as_the_estimated_step(traced):
    workload, layout, events = traced
    end_s = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X") / 1e6
    assert end_s == pytest.approx(estimate_layout(workload, layout).step_time_s, rel=0.02)


def test_each_track_is_named_and_its_slices_never_overlap(traced):
    _, layout, events = traced
    names = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append((round(event["ts"] * 1000), round(event["dur"] * 1000)))
    assert tracks.keys() == names.keys()
    assert len({thread for _, thread in names}) == len(names)
    assert Counter(names.values())["compute"] == layout.pp
    assert {stage for (stage, _), name in names.items() if "link" in name} == set(range(1, layout.pp + 1))
    for slices in tracks.values():
        assert all(start + duration <= later for (start, duration), (later, _) in pairwise(slices))


def test_a_step_too_long_to_open_is_refused(exported):
    with pytest.raises(InputError, match="too long to trace"):
        exported("trace", "llama-3.1-8b", 8, {"pp": 8}, train={"global_batch_size": 2**20})
