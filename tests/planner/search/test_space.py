"""The values that a search covers, against the documented table written out as plain loops."""

from itertools import product

import pytest

from meshplan.models.inputs.jobs import load_job
from meshplan.models.layout.axes import Axes, Mesh, MicroBatch, RecomputeMode, Sharding
from meshplan.planner.search.explain import every_layout
from meshplan.planner.search.run import spaces_of
from meshplan.planner.search.solve import layouts_of

POWERS = [2**power for power in range(18)]


def space_of(model, num_gpus, *, seq_len=8192, batch=1536, framework="megatron", layout=None, node=8, **search):
    cluster = {"gpu": "H100", "gpus_per_node": node} | ({"num_gpus": num_gpus} if num_gpus else {})
    train, software = {"seq_len": seq_len, "global_batch_size": batch}, {"framework": framework}
    job = {"model": model, "cluster": cluster, "train": train, "software": software, "search": search}
    return spaces_of(load_job(job | {"layout": layout or {}}))[0]


def covered(space):
    return {
        (pipeline.pp, pipeline.vpp, row)
        for pipeline in space.pipelines
        if (columns := every_layout(space, pipeline))
        for row in layouts_of(columns, columns["dp"] > 0)
    }


def documented(model, num_gpus, seq_len, degrees):
    """For Megatron, on nodes of 8, with a batch of 1,536."""
    divisors = [value for value in range(1, num_gpus + 1) if num_gpus % value == 0]
    plain = divisors if degrees == "any" else [value for value in divisors if value in POWERS]
    experts = model.experts.count if model.experts else 1
    sizes = [size for size in range(1, 17) if 1536 % size == 0]
    for tp, cp, pp in product(plain, plain, plain if degrees == "pow2" else divisors):
        dp, rest = divmod(num_gpus, tp * cp * pp)
        if rest or tp > 8 or pp > 64 or (cp > 1 and seq_len / cp < 2048):
            continue
        stage_layers = -(-model.num_layers // pp)
        vpps = {1, 2, 4, 8, *(vpp for vpp in range(1, 17) if stage_layers % vpp == 0)} if pp > 1 else {1}
        etps = {1, tp} if 1 < experts <= 16 else {1}
        for vpp, ep, etp, zero, size, recompute in product(vpps, plain, etps, (0, 1), sizes, range(3)):
            if experts % ep == 0 and (size == 1 or size * seq_len <= 32768) and pp * vpp <= model.num_layers + 2:
                yield (
                    pp,
                    vpp,
                    Axes(Mesh(dp, tp, cp, ep, etp), Sharding(zero, dp * cp), MicroBatch(int(tp > 1), size, recompute)),
                )


@pytest.mark.parametrize(
    ("model", "num_gpus", "seq_len", "degrees"),
    [
        ("llama-3.1-405b", 3072, 8192, "auto"),
        ("llama-3.1-70b", 131072, 131072, "pow2"),
        ("llama-2-7b", 96, 6144, "any"),
        ("mixtral-8x7b", 96, 4096, "auto"),
        ("deepseek-v3", 2048, 4096, "auto"),
    ],
)
def test_the_space_is_the_documented_one(model, num_gpus, seq_len, degrees):
    space = space_of(model, num_gpus, seq_len=seq_len, degrees=degrees)
    assert covered(space) == set(documented(space.workload.model, num_gpus, seq_len, degrees))


def test_without_a_count_it_doubles_from_8():
    assert space_of("llama-2-7b", None, max_gpus=100).num_gpus == (8, 16, 32, 64)


@pytest.mark.parametrize(
    ("node", "num_gpus", "tp", "sizes"), [(8, 64, 1, {64, 8}), (8, 64, 2, {32, 4}), (72, 576, 1, {576, 72, 64})]
)
def test_zero_3_also_shards_within_one_domain(node, num_gpus, tp, sizes):
    space = space_of("llama-2-7b", num_gpus, framework="generic", node=node, layout={"tp": tp, "pp": 1, "cp": 1})
    found = {(axes.sharding.zero, axes.sharding.shard_size) for *_, axes in covered(space)}
    assert found == {*((zero, max(sizes)) for zero in range(3)), *((3, size) for size in sizes)}


def test_a_pin_may_go_outside_the_ranges():
    pins = {"tp": 32, "cp": 8, "pp": 3, "vpp": 5, "micro_batch_size": 12, "zero": 3, "shard_size": 2}
    found = covered(space_of("llama-3.1-70b", 1536, layout=pins | {"recompute": "full"}))
    assert found == {(3, 5, Axes(Mesh(2, 32, 8), Sharding(3, 2), MicroBatch(1, 12, RecomputeMode.full)))}


def test_each_framework_offers_its_own_schedules():
    def schedules(framework):
        return {pipeline.schedule_name for pipeline in space_of("llama-2-7b", 8, framework=framework).pipelines}

    assert schedules("megatron") == {"1f1b", "interleaved"}
    assert len(schedules("generic")) == 8
