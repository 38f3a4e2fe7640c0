"""Which measurements a table may use."""

from math import ceil

from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Collective, Kernel
from ...models.hardware.measurements import kernel_of
from ...models.hardware.rooflines import floor_time_s
from ...storage.measurements import Measurement
from .reports import MEMORY_OP

MAX_SPREAD = 0.25  # of the median
SPREAD_FLOOR_US = 2.0  # the timer's own jitter
ROOFLINE_SLACK = 0.9  # boost clocks, and writes that are still in the cache when the kernel ends
MAX_TIME_US = 3.6e9


def measured_kernel(card: Gpu | None, measurement: Measurement) -> Kernel | None:
    """Measurements count hosts, but the engine's nodes are scale-up domains, and an NVL72 rack's spans 18 hosts."""
    kernel = kernel_of(measurement.op, measurement.dtype or "", measurement.shape)
    if isinstance(kernel, Collective) and card and card.gpus_per_node > card.host_gpus:
        return kernel._replace(nodes=ceil(kernel.ranks / card.gpus_per_node))
    return kernel


def screened(card: Gpu | None, measurement: Measurement) -> Measurement:
    """With the reason, where it must be set aside."""
    return measurement._replace(set_aside=measurement.set_aside or _fault(card, measurement))


def _fault(card: Gpu | None, measurement: Measurement) -> str | None:
    if measurement.op == MEMORY_OP and measurement.source == "runs":
        return None
    time_us, spread_us = measurement.time_us, measurement.spread_us or 0.0
    kernel = measured_kernel(card, measurement)
    if time_us < 1e-3 or (kernel and time_us > MAX_TIME_US):
        return f"impossible: a time of {time_us:g} us"
    if isinstance(kernel, Collective) and (kernel.ranks < 2 or kernel.nodes > kernel.ranks):
        return f"impossible: a collective of {kernel.ranks} rank(s) on {kernel.nodes} node(s)"
    if card and kernel and time_us < ROOFLINE_SLACK * (floor_us := floor_time_s(card, kernel) * 1e6):
        limit = "links allow" if isinstance(kernel, Collective) else "roofline allows"
        return f"impossible: {time_us:,.1f} us, where {card.name}'s {limit} no less than {floor_us:,.1f} us"
    if spread_us > max(MAX_SPREAD * time_us, SPREAD_FLOOR_US):
        return f"noisy: its spread is {spread_us / time_us:.0%} of its median"
    return None
