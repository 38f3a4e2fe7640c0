"""The links that placement charges for, against flows that share them fairly (max-min) until the last one ends."""

from collections import Counter
from itertools import chain, permutations

import numpy as np
import pytest

from meshplan.models.catalogue import load_gpu
from meshplan.models.costs.step import layout_costs
from meshplan.models.hardware.collectives import collective_floor_s
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import Mesh, Sharding
from meshplan.models.layout.placement import pair_across_pods, place
from meshplan.models.layout.seating import Arrangement, seating_of
from meshplan.models.pipeline.shape import DOWN
from meshplan.models.workload.resolve import layout_of_job

SIZE, NIC = 2**30, 50e9
USUAL, REORDERED = "tp-cp-dp-pp", "tp-cp-pp-dp"


def finish_s(flows, capacity):
    """Each flow is its bytes and its links. Rates rise together, and stop rising on each link that fills."""
    merged = Counter(flows)  # equal flows get equal rates
    links = {link: index for index, link in enumerate(dict.fromkeys(link for _, path in merged for link in path))}
    uses = np.zeros((len(links), len(merged)))
    for column, ((_, path), count) in enumerate(merged.items()):
        uses[[links[link] for link in path], column] = count
    left, now = np.array([float(size) for size, _ in merged]), 0.0
    while (active := left > 1).any():
        rates, rising, spare = np.zeros(len(left)), active.copy(), np.array([float(capacity(link)) for link in links])
        while rising.any():
            load = uses @ rising
            step = (spare[load > 0] / load[load > 0]).min()
            rates, spare = rates + step * rising, spare - step * load
            rising &= ~uses[spare < 1].any(axis=0)
        lasts = (left[active] / rates[active]).min()
        left, now = left - rates * lasts, now + lasts
    return now


class Machine:
    """A scale-up link costs nothing here. The ranks of a group in one node pool their NICs."""

    def __init__(self, node, used, pod_nodes, oversubscription, order, *, dp, tp=1, cp=1, pp=1, ep=1):
        figures = {"gpus_per_node": node, "scaleup_gb_per_s": 1e6, "scaleout_gbps": 400, "gpus_per_host": 4}
        self.gpu = load_gpu(
            {"base": "gb200", **figures, "pod_gpus": pod_nodes * node, "oversubscription": oversubscription}
        )
        self.used, self.pod, self.uplink = used, pod_nodes * used, pod_nodes * node * NIC / oversubscription
        seating = seating_of(self.gpu, Arrangement(used, rank_order=order))
        self.placement = place(Mesh(dp, tp, cp, ep), Sharding(1, dp * cp), pp, seating)
        ranks = np.arange(dp * tp * cp * pp)
        ranks = ranks.reshape(pp, dp, cp, tp) if order == USUAL else ranks.reshape(dp, pp, cp, tp).swapaxes(0, 1)
        self.stages = ranks.reshape(pp, -1)
        self.groups = {
            "cp": ranks.swapaxes(2, 3).reshape(-1, cp),
            "dp": ranks.transpose(0, 3, 1, 2).reshape(-1, dp * cp),
            "ep": self.stages.reshape(-1, ep),
        }

    def seconds(self, transfers):
        """Each is a size, a sender, a receiver, and the group whose NICs carry it."""
        flows = []
        for size, source, target, group in transfers:
            if source // self.used != target // self.used:
                ends = (("out", source), ("in", target))
                path = [(way, tuple(it for it in group if it // self.used == rank // self.used)) for way, rank in ends]
                if source // self.pod != target // self.pod:
                    path += [(way, rank // self.pod) for way, rank in ends]
                flows.append((size, tuple(path)))
        return finish_s(flows, lambda link: len(link[1]) * NIC if isinstance(link[1], tuple) else self.uplink)

    def ring_s(self, axis):
        groups = self.groups[axis].tolist()
        size = SIZE * (1 - 1 / len(groups[0]))
        return self.seconds((size, ring[at - 1], rank, ring) for ring in groups for at, rank in enumerate(ring))

    def exchange_s(self, axis):
        groups = self.groups[axis].tolist()
        return self.seconds((SIZE / len(group), *pair, group) for group in groups for pair in permutations(group, 2))

    def priced_s(self, group, op):
        return collective_floor_s(self.gpu, group.collective(op, SIZE))


SERVERS, RACKS, PART_RACKS = (4, 4), (72, 72), (72, 64)


@pytest.mark.parametrize(
    ("nodes", "pod_nodes", "oversubscription", "order", "degrees"),
    [
        (SERVERS, 4, 4, USUAL, {"dp": 64}),  # one ring: a narrow uplink is still wider than a node's NICs
        (SERVERS, 4, 8, USUAL, {"dp": 16, "tp": 4}),
        (SERVERS, 2, 5, USUAL, {"dp": 8, "tp": 4, "pp": 2}),
        (SERVERS, 3, 6, USUAL, {"dp": 4, "tp": 4, "pp": 3}),  # pods that cut the stages unevenly
        (SERVERS, 8, 16, REORDERED, {"dp": 4, "tp": 4, "pp": 4}),
        (SERVERS, 4, 8, REORDERED, {"dp": 8, "tp": 2, "pp": 4}),
        (SERVERS, 5, 7, REORDERED, {"dp": 5, "tp": 4, "pp": 3}),
        (RACKS, 8, 1, USUAL, {"dp": 64, "pp": 9}),
        (RACKS, 2, 40, USUAL, {"dp": 24, "tp": 8, "pp": 3}),
        (PART_RACKS, 2, 40, USUAL, {"dp": 64, "tp": 8}),
    ],
)
def test_rings_share_nics_and_uplinks_as_flows_do(nodes, pod_nodes, oversubscription, order, degrees):
    machine = Machine(*nodes, pod_nodes, oversubscription, order, **degrees)
    assert machine.priced_s(machine.placement.dense.shards, "all_gather") == pytest.approx(machine.ring_s("dp"))


@pytest.mark.parametrize(
    ("nodes", "pod_nodes", "oversubscription", "degrees"),
    [
        (SERVERS, 2, 3, {"dp": 32, "ep": 16}),
        (SERVERS, 4, 3, {"dp": 32, "ep": 16}),  # each within its pod
        (SERVERS, 3, 9, {"dp": 48, "ep": 16}),
        (SERVERS, 5, 12, {"dp": 32, "ep": 8}),  # one group has the uplink to itself
        (RACKS, 8, 1, {"dp": 192, "pp": 3, "ep": 64}),
        (PART_RACKS, 1, 4, {"dp": 128, "ep": 128}),
    ],
)
def test_all_to_alls_share_them_as_flows_do(nodes, pod_nodes, oversubscription, degrees):
    machine = Machine(*nodes, pod_nodes, oversubscription, USUAL, **degrees)
    assert machine.priced_s(machine.placement.layer.ep, "all_to_all") == pytest.approx(machine.exchange_s("ep"))


def test_a_part_that_does_not_divide_its_group_is_priced_to_the_nearest_whole_node():
    machine = Machine(*RACKS, 2, 1, USUAL, dp=128)  # 72 and 56, as two of 64
    assert machine.priced_s(machine.placement.dense.shards, "all_gather") == pytest.approx(machine.ring_s("dp") * 7 / 8)


@pytest.mark.parametrize("oversubscription", [2, 12])
def test_a_context_ring_leaves_each_pod_once(oversubscription):
    machine = Machine(*SERVERS, 4, oversubscription, USUAL, dp=1, tp=4, cp=8)
    hops = [(ring[at - 1], rank) for ring in machine.groups["cp"].tolist() for at, rank in enumerate(ring)]
    expected_s = machine.seconds((SIZE, *hop, hop) for hop in hops)
    assert machine.priced_s(machine.placement.layer.cp.neighbours, "send_recv") == pytest.approx(expected_s)


@pytest.mark.parametrize(
    ("order", "dp", "pp", "pod_nodes"),
    [
        (USUAL, 4, 4, 4),
        (USUAL, 8, 2, 2),
        (USUAL, 2, 8, 8),
        (USUAL, 4, 3, 6),
        (REORDERED, 4, 4, 4),
        (REORDERED, 2, 8, 4),
    ],
)
def test_pipeline_sends_pay_for_the_uplinks_that_they_cross(order, dp, pp, pod_nodes):
    machine = Machine(*SERVERS, pod_nodes, 6, order, dp=dp, tp=4, pp=pp)
    job = load_job(
        {
            "model": "llama-3.1-8b",
            "cluster": {"gpu": machine.gpu.model_dump(), "num_gpus": 4 * dp * pp},
            "train": {"seq_len": 4096, "global_batch_size": 64},
            "layout": {"tp": 4, "pp": pp, "rank_order": order},
        }
    )
    workload = workload_of(job)
    sends_s = layout_costs(workload, layout_of_job(workload, job)).durations(slice(1)).slots.send_s[DOWN, 0, :-1]
    sends = [[(SIZE, *pair, pair) for pair in machine.stages[at : at + 2].T.tolist()] for at in range(pp - 1)]
    hindered = np.array([machine.seconds(of_stage) > 1.001 * SIZE / NIC for of_stage in sends])
    slowest = pair_across_pods(machine.placement.stages.uplink_share if hindered.any() else 1.0)
    assert machine.priced_s(slowest, "send_recv") == pytest.approx(machine.seconds(chain(*sends)))  # all stages at once
    assert (sends_s > 1.2 * sends_s.min()).tolist() == (hindered & ~hindered.all()).tolist()
