"""Collectives, under torchrun. Sizes count as in nccl-tests: the whole buffer on one rank."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch.distributed as dist

from ..device import synchronize
from ..extra import torch
from .cases import WrongResult
from .records import Timed

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast")
GPU_SIZES_BYTES = tuple(4**power for power in range(6, 16))  # 4 KiB to 1 GiB
HOST_SIZES_BYTES = (2**12, 2**18)
SAMPLES = 5
SAMPLE_BYTES = 2**28  # small collectives run several at a time, so that one wait for the device does not count

# Newer PyTorch has renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def world_size() -> int:
    """The ranks that torchrun, or a launcher that sets the same variables, has started; 1 without one."""
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def time_collectives(device: torch.device, wanted: Sequence[tuple[str, dict[str, Any]]] = ()) -> Iterator[Timed]:
    """Every rank must run this to its end. All groups of one kind run at once, as they do in training."""
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    try:
        for groups, nodes in _groupings(world_size(), _ranks_per_node()):
            group, _ = dist.new_subgroups_by_enumeration(groups)
            ranks = len(groups[0])
            todo = [(op, size) for op in OPS for size in (GPU_SIZES_BYTES if on_gpu else HOST_SIZES_BYTES)]
            if on_gpu:
                todo += [(op, it["size_bytes"]) for op, it in wanted if (it["ranks"], it["nodes"]) == (ranks, nodes)]
            for op, size_bytes in dict.fromkeys(todo):
                share = max(size_bytes // 4 // ranks, 1)
                samples_s = _time(op, share, group, device if on_gpu else torch.device("cpu"))
                if samples_s:
                    yield Timed(
                        op, "fp32", {"size_bytes": share * ranks * 4, "ranks": ranks, "nodes": nodes}, samples_s
                    )
    finally:
        dist.destroy_process_group()


def _ranks_per_node() -> int:
    hosts = [""] * world_size()
    dist.all_gather_object(hosts, socket.gethostname() + os.environ.get("GROUP_RANK", ""))
    per_node = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(per_node)]:
        raise ValueError("every node must run the same number of ranks, numbered node by node")
    return per_node


def _groupings(world: int, per_node: int) -> list[tuple[list[list[int]], int]]:
    """All ranks together; and across nodes also each node alone, and the ranks that share a place in their nodes."""
    nodes = world // per_node
    groupings = [([list(range(world))], nodes)]
    if nodes > 1 and per_node > 1:
        groupings.append(([list(range(first, first + per_node)) for first in range(0, world, per_node)], 1))
        groupings.append(([list(range(place, world, per_node)) for place in range(per_node)], nodes))
    return groupings


def _time(op: str, share: int, group: Any, device: torch.device) -> list[float]:
    """The slowest rank's samples; none if any rank lacks the memory."""
    try:
        call = _prepare(op, share, group, device)
    except torch.OutOfMemoryError:
        call = None
    if _on_any_rank(call is None, device) or call is None:
        return []
    run, result, expected = call
    run()
    if _on_any_rank(not torch.equal(result.view(len(expected), -1)[:, -1].cpu(), expected), device):
        raise WrongResult(f"{op} of {result.nbytes} bytes gave a wrong result: check the network before training on it")
    calls = min(max(SAMPLE_BYTES // (4 * share * group.size()), 1), 20)
    samples_s = []
    for _ in range(SAMPLES):
        dist.barrier()
        synchronize(device)
        started = perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        samples_s.append((perf_counter() - started) / calls)
    slowest = torch.tensor(samples_s, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def _on_any_rank(happened: bool, device: torch.device) -> bool:
    count = torch.tensor([float(happened)], device=device)
    dist.all_reduce(count)
    return bool(count)


def _prepare(
    op: str, share: int, group: Any, device: torch.device
) -> tuple[Callable[[], Any], torch.Tensor, torch.Tensor]:
    """The call, its result, and the value that each equal part of the result must hold. Rank r sends r + 1."""
    ranks, own = group.size(), group.rank()
    sent = torch.full((ranks * share,), own + 1.0, device=device)
    received = torch.zeros_like(sent)
    each = torch.arange(1.0, ranks + 1)
    members = dist.get_process_group_ranks(group)

    def send_and_receive() -> None:
        send = dist.P2POp(dist.isend, sent, members[(own + 1) % ranks], group)
        for request in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, members[own - 1], group)]):
            request.wait()

    part = received[:share]
    calls = {
        "all_reduce": (lambda: dist.all_reduce(sent, group=group), sent, each.sum()[None]),
        "all_gather": (lambda: _all_gather(received, sent[:share], group=group), received, each),
        "reduce_scatter": (lambda: _reduce_scatter(part, sent, group=group), part, each.sum()[None]),
        "all_to_all": (lambda: dist.all_to_all_single(received, sent, group=group), received, each),
        "send_recv": (send_and_receive, received, each[own - 1][None]),
        "broadcast": (lambda: dist.broadcast(sent, members[0], group=group), sent, each[:1]),
    }
    return calls[op]
