"""Each schedule against its published bubble and memory in flight.

F, I and W are one chunk's forward, input gradient and weight gradient. The formulas are those of Narayanan et al. 2021
(GPipe, 1F1B, interleaved), Qi et al. 2023, table 2 (ZB-H1, ZB-H2, ZB-V), and DeepSeek's DualPipe repository.
"""

from collections import Counter
from itertools import product

import pytest

from meshplan.models.layout import schedules
from meshplan.models.layout.schedules import SCHEDULES
from meshplan.models.pipeline import timeline
from meshplan.models.pipeline.shape import balanced_split

BUBBLES = {
    "gpipe": lambda pp, f, i, w: (pp - 1) * (f + i + w),
    "1f1b": lambda pp, f, i, w: (pp - 1) * (f + i + w),
    "interleaved": lambda pp, f, i, w: (pp - 1) * (f + i + w),
    "zb1p": lambda pp, f, i, w: (pp - 1) * (f + i - w),
    "zb2p": lambda pp, f, i, w: (pp - 1) * (f + i - 2 * w),
    # (PP / 2 - 1)(F&B + B - 3W), with B = I + W and F&B = F + B. DualPipeV runs those PP stages on half the devices.
    "dualpipe": lambda pp, f, i, w: (pp // 2 - 1) * (f + 2 * (i + w) - 3 * w),
    "dualpipev": lambda pp, f, i, w: (pp - 1) * (f + 2 * (i + w) - 3 * w),
}


def bubble(pipeline, result, micro_batches, pass_s):
    """A staggered schedule's step is its longest stage, as in Qi et al."""
    spans = result.end_s - (result.start_s if pipeline.schedule.staggers_steps else 0)
    return spans.max() - micro_batches * pipeline.vpp * pass_s


@pytest.mark.parametrize("schedule", BUBBLES)
@pytest.mark.parametrize("times", [(1, 1, 1), (1, 1.2, 0.8), (1, 1, 0.5)])
def test_the_bubble_is_the_published_one(pipeline_of, run_uniform, schedule, times):
    if SCHEDULES[schedule].pairs_passes:  # DualPipe's formula is exact where F = I, as in its figure
        times = (times[1], *times[1:])
    for pp, vpp, rounds in product((2, 4, 8, 16), (2, 3), (2, 4, 7)):
        pipeline, micro_batches = pipeline_of(schedule, pp, vpp), rounds * pp
        result = run_uniform(pipeline, micro_batches, *times)
        expected = BUBBLES[schedule](pp, *times)
        assert bubble(pipeline, result, micro_batches, sum(times)) == pytest.approx(expected, abs=1e-9), (pp, rounds)


@pytest.mark.parametrize("pp", [2, 3, 4, 8, 16])
def test_zbv_has_no_bubble_when_the_passes_take_equal_time(pipeline_of, run_uniform, pp):
    pipeline = pipeline_of("zbv", pp)
    for micro_batches in (2 * pp - 1, 2 * pp, 5 * pp + 1):
        assert bubble(pipeline, run_uniform(pipeline, micro_batches), micro_batches, 3) == 0


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_the_bubble_holds_with_fewer_micro_batches_than_stages(pipeline_of, run_uniform, schedule):
    for micro_batches in range(1, 9):
        assert run_uniform(pipeline_of(schedule, 8), micro_batches).end_s.max() == 3 * (micro_batches + 7)


def most_held(pipeline, result, sizes=None):
    """By stage, the most chunks whose forward has run and whose weight gradient has not."""
    held, most = Counter(), Counter()
    change = {schedules.FORWARD: 1, schedules.BACKWARD: -1, schedules.WEIGHT_GRADIENT: -1}
    for kind, slot, *_ in result.events:
        stage = int(slot) // pipeline.slots_per_stage
        held[stage] += change.get(kind, 0) * (sizes[int(slot)] if sizes else 1)
        most[stage] = max(most[stage], held[stage])
    return [most[stage] for stage in range(pipeline.pp)]


IN_FLIGHT = {
    "gpipe": lambda pp, v, m, r: m,
    "1f1b": lambda pp, v, m, r: min(pp - r, m),
    "interleaved": lambda pp, v, m, r: min(2 * (pp - r - 1) + (v - 1) * pp + 1, m * v),
    "zb1p": lambda pp, v, m, r: min(pp, m),
    "zb2p": lambda pp, v, m, r: min(2 * pp - 1, m),
    "zbv": lambda pp, v, m, r: 2 * min(pp, m),
    "dualpipe": lambda pp, v, m, r: pp + 1,
    "dualpipev": lambda pp, v, m, r: 2 * pp + 1,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_memory_in_flight_is_the_published_one(pipeline_of, run_uniform, schedule):
    for pp, vpp, rounds in product((2, 4, 8), (2, 4), (1, 2, 3, 6)):
        if rounds < 2 and SCHEDULES[schedule].folded:
            continue
        pipeline, micro_batches = pipeline_of(schedule, pp, vpp), rounds * pp
        expected = [IN_FLIGHT[schedule](pp, vpp, micro_batches, stage) for stage in range(pp)]
        assert most_held(pipeline, run_uniform(pipeline, micro_batches)) == expected, (pp, vpp, rounds)
        each = micro_batches // pipeline.schedule.copies
        counted = [
            sum(min(pipeline.in_flight[slot].held, each) for slot in pipeline.slots_of(stage)) for stage in range(pp)
        ]
        assert counted == expected, (pp, vpp, rounds)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_pass_runs_once_for_any_number_of_micro_batches(pipeline_of, run_uniform, schedule):
    for pp, vpp in product((1, 2, 3, 4, 6, 7), (2,) if SCHEDULES[schedule].vpp else (2, 3, 5)):
        if pp % SCHEDULES[schedule].copies:
            continue
        pipeline = pipeline_of(schedule, pp, vpp)
        for micro_batches in range(1, 3 * pp + 3):
            counts = timeline.micro_batches_by_slot(pipeline, micro_batches).tolist()
            assert sum(counts) == micro_batches * pp * pipeline.vpp
            expected = sorted((slot, batch) for slot, count in enumerate(counts) for batch in range(count))
            for round_size in {pp, max(micro_batches // max(micro_batches // pp, 1), pp)}:
                events = run_uniform(pipeline, micro_batches, round_size=round_size).events
                for kinds in (
                    [schedules.FORWARD],
                    [schedules.BACKWARD, schedules.INPUT_GRADIENT],
                    [schedules.BACKWARD, schedules.WEIGHT_GRADIENT],
                ):
                    assert sorted((slot, batch) for kind, slot, batch, *_ in events if kind in kinds) == expected


def test_a_balanced_split_is_even_and_spares_the_ends():
    for layers in range(1, 130):
        for chunks in range(1, layers + 3):
            split = balanced_split(layers, chunks)
            assert (len(split), sum(split)) == (chunks, layers)
            assert max(split) - min(split) <= 1
            assert all(split[1:-1])
            assert split[-1] == min(split)
            assert split[0] == min(split) or split.count(min(split)) == 1


def test_left_over_layers_are_not_all_put_on_the_last_stage():
    assert balanced_split(61, 8) == (7, 7, 8, 8, 8, 8, 8, 7)
    assert balanced_split(126, 16) == (7, *[8] * 14, 7)
    assert balanced_split(126, 128) == (0, *[1] * 126, 0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_layers_in_flight_on_uneven_chunks_are_those_of_the_timeline(pipeline_of, run_uniform, schedule):
    for pp, vpp, layers, rounds in product((2, 4, 8), (2, 4), (30, 45, 61, 94), (1, 2, 3)):
        vpp = SCHEDULES[schedule].vpp or vpp
        if rounds < 2 and SCHEDULES[schedule].pairs_passes:
            continue
        pipeline = pipeline_of(schedule, pp, vpp, balanced_split(layers, pp * vpp))
        sizes = [pipeline.stage_layers[chunk] for chunk in pipeline.chunk_of_slot]
        each = rounds * pp // pipeline.schedule.copies
        counted = [
            sum(min(pipeline.in_flight[slot].held, each) * sizes[slot] for slot in pipeline.slots_of(stage))
            for stage in range(pp)
        ]
        found = most_held(pipeline, run_uniform(pipeline, rounds * pp), sizes)
        # The stage with the loss is counted at a moment when it also holds the logits, which may be one layer fewer.
        last = pipeline.routes[0][-1] // pipeline.slots_per_stage
        assert found[last] - counted[last] in (0, 1), (pp, vpp, layers, rounds)
        found[last] = counted[last]
        assert counted == found, (pp, vpp, layers, rounds)
