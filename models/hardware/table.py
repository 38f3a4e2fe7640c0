"""Cost tables: measured kernel times, as corrections to the analytic model.

A table keeps raw times. A lookup takes what the table beneath it would say (the built-in table, and beneath that the
analytic model) and multiplies it by the ratio of measured to said, interpolated between the nearest measurements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from math import exp, log
from typing import Any, NamedTuple

from .gpu import Gpu
from .interpolation import Family, Surface, families, position
from .kernels import Collective, Kernel, Timing
from .rooflines import analytic_time_s, floor_time_s

MAX_CACHED_TIMINGS = 200_000
MAX_CACHED_GPUS = 64
MAX_SURFACE_POINTS = 2500  # the newest of a family; fitting takes their number cubed


class SiteMemory(NamedTuple):
    """What a site's reports say of the memory that one framework needs there."""

    margin: float = 0.0  # a share of the need, added to it
    ran_out: Mapping[Hashable, Mapping[Hashable, int]] = {}  # as workload/reported.py reads it


class ModelSite(NamedTuple):
    """Site factors and their covariances, by framework, for one model whose runs the site has reported."""

    factors: Mapping[str, Mapping[str, float]]
    covariances: Mapping[str, Sequence[Sequence[float]]]
    noise_scales: Mapping[str, float] = {}


class CostTable:
    """What `times_s` measured on `card` say about any kernel. With no arguments, the analytic model alone."""

    _latest: tuple[Gpu | None, dict[Kernel, Timing]]

    def __init__(
        self,
        card: Gpu | None = None,
        times_s: Mapping[Kernel, float] | None = None,
        *,
        fallback: CostTable | None = None,
        cost_table_id: int | None = None,
        factors: Mapping[str, Mapping[str, float]] | None = None,
        covariances: Mapping[str, Sequence[Sequence[float]]] | None = None,
        memory: Mapping[str, SiteMemory] | None = None,
        models: Mapping[str, ModelSite] | None = None,
        noise_scales: Mapping[str, float] | None = None,
    ) -> None:
        self.card = card
        self.times_s = dict(times_s or {})
        self.fallback = fallback
        self.cost_table_id = cost_table_id
        self.factors = {framework: dict(values) for framework, values in (factors or {}).items()}
        self.covariances = {framework: tuple(map(tuple, rows)) for framework, rows in (covariances or {}).items()}
        self.memory = dict(memory or {})
        self.noise_scales = dict(noise_scales or {})
        self._by_model = {key: self._under(site) for key, site in (models or {}).items()}
        self.clear_caches()

    def timing(self, gpu: Gpu, kernel: Kernel) -> Timing:
        """The kernel's time on `gpu`, never below its roofline, and what that time rests on."""
        latest_gpu, timings = self._latest
        if gpu is not latest_gpu:  # hashing a GPU costs more than a cached lookup
            if len(self._timings) > MAX_CACHED_GPUS:
                self.clear_caches()
            timings = self._timings.setdefault(gpu, {})
            self._latest = gpu, timings
        timing = timings.get(kernel)
        if timing is None:
            if len(timings) > MAX_CACHED_TIMINGS:
                timings.clear()
            timing = timings[kernel] = self._look_up(gpu, kernel)
        return timing

    def site_factors(self, framework: str) -> Mapping[str, float]:
        """The factors that the site's own runs fitted for a framework. One that is absent is 1."""
        return self.factors.get(framework, {})

    def site_covariance(self, framework: str) -> tuple[tuple[float, ...], ...] | None:
        """Of the logarithms of those factors, as the site's measurements have narrowed it. None: they have not."""
        return self.covariances.get(framework)

    def site_noise_scale(self, framework: str) -> float:
        """How far the site's runs stray from their estimates, over how far runs usually do."""
        return self.noise_scales.get(framework, 1.0)

    def site_memory(self, framework: str) -> SiteMemory:
        return self.memory.get(framework) or SiteMemory()

    def with_factors(self, framework: str, factors: Mapping[str, float]) -> CostTable:
        """The same kernel times, under other site factors."""
        return self._under(ModelSite({framework: factors}, {}))

    def for_model(self, key: str) -> CostTable:
        """With the factors that the site's runs of this very model gave, if there were any."""
        return self._by_model.get(key, self)

    def clear_caches(self) -> None:
        """Forget all that was derived from the analytic model."""
        self._timings: dict[Gpu, dict[Kernel, Timing]] = {}
        self._latest = None, {}
        self._surfaces: dict[tuple[Family, Gpu | None], Surface] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_timings": {}, "_latest": (None, {}), "_surfaces": {}}

    def _under(self, site: ModelSite) -> CostTable:
        return CostTable(
            fallback=self,
            cost_table_id=self.cost_table_id,
            factors={**self.factors, **site.factors},
            covariances={**self.covariances, **site.covariances},
            memory=self.memory,
            noise_scales={**self.noise_scales, **site.noise_scales},
        )

    def _look_up(self, gpu: Gpu, kernel: Kernel) -> Timing:
        if kernel in self.times_s and (isinstance(kernel, Collective) or self._is_card(gpu)):
            return Timing(max(self.times_s[kernel], floor_time_s(gpu, kernel)), "measured")
        beneath = self._beneath(gpu, kernel)
        if beneath.time_s <= 0 or not self.times_s:
            return beneath
        log_ratio, unexplained = 0.0, 1.0
        for family in families(kernel):
            if family in self._members and unexplained:
                value, trust = self._surface(family, gpu, kernel).at(position(gpu, kernel))
                log_ratio += unexplained * trust * value
                unexplained *= 1 - trust
        time_s = max(beneath.time_s * exp(log_ratio), floor_time_s(gpu, kernel))
        return Timing(time_s, "interpolated" if unexplained < 0.5 else beneath.basis)

    def _beneath(self, gpu: Gpu, kernel: Kernel) -> Timing:
        if self.fallback:
            return self.fallback.timing(gpu, kernel)
        return Timing(analytic_time_s(gpu, kernel), "datasheet")

    def _is_card(self, gpu: Gpu) -> bool:
        card = self.card
        return (
            card is not None and (gpu.name, gpu.hbm_gb_per_s) == (card.name, card.hbm_gb_per_s) and same_die(gpu, card)
        )

    @cached_property
    def _members(self) -> dict[Family, list[Kernel]]:
        members = defaultdict(list)
        for kernel in self.times_s:
            # Every collective also speaks for its link as a whole.
            for family in families(kernel)[: 2 if isinstance(kernel, Collective) else 1]:
                members[family].append(kernel)
        return dict(members)

    def _surface(self, family: Family, gpu: Gpu, like: Kernel) -> Surface:
        # A measured network is the site's network, whatever a job says of its links: correcting for both would
        # count a slow fabric twice.
        networked = isinstance(like, Collective)
        key = family, gpu if networked else None
        surface = self._surfaces.get(key)
        if surface is None:
            card = gpu if networked else self.card or gpu
            kernels = self._members[family][-MAX_SURFACE_POINTS:]
            log_ratios = [log(self.times_s[kernel] / self._beneath(card, kernel).time_s) for kernel in kernels]
            if len(family) == 1:
                # A slow link slows every collective, but trees and in-switch reduction speed up only their own.
                log_ratios = [max(log_ratio, 0.0) for log_ratio in log_ratios]
            surface = self._surfaces[key] = Surface([position(card, kernel) for kernel in kernels], log_ratios)
        return surface


def same_die(first: Gpu, second: Gpu) -> bool:
    """Whether two GPUs differ at most in their memory and links, as the H100, H200 and H800 do."""
    return (first.generation, first.bf16_tflops) == (second.generation, second.bf16_tflops)


ANALYTIC_TABLE = CostTable()
