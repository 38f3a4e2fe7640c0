"""How much sites differ from the one that the constants describe. `scripts/fit_constants.py` learns the values."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log

import numpy as np

# What a site's own runs may scale. Each multiplies a time, and is 1 by default. Stored tables rely on their order.
SITE_FACTORS = ("matmul", "attention", "memory_bound", "launch", "scaleup", "scaleout", "rails")
FACTOR_WORDS = {
    "matmul": "matrix multiplies",
    "attention": "attention kernels",
    "memory_bound": "memory-bound kernels",
    "launch": "the host's kernel launches",
    "scaleup": "the links within a node",
    "scaleout": "the network between nodes",
    "rails": "rings that span a node's NICs",
}
# The factors that a benchmark of each link measures.
LINK_FACTORS = {"scaleup": ("scaleup",), "scaleout": ("scaleout", "rails")}
# Software that is older than its job says has fewer fused kernels, so more memory traffic and more launches.
AGED = np.array([name in ("memory_bound", "launch") for name in SITE_FACTORS])
HOST_RAILS = 8  # a ring over so many NICs takes the whole of a site's `rails` factor


def rails_share(rails: float) -> float:
    """The power of the `rails` factor, for a collective that counts on so many NICs of each node."""
    return min(log(rails, HOST_RAILS), 1)


@dataclass(frozen=True)
class SiteSpread:
    """Standard deviations of natural logarithms."""

    own: Mapping[str, float]  # of each site factor alone
    shared: float  # of all of them together
    software_age: float
    dense_run: float  # of one run about its site's prediction, as is the next
    moe_run: float
    allocator_slack: float  # of the memory that a run needs

    def covariance(self) -> np.ndarray:
        own = np.diag([self.own[name] ** 2 for name in SITE_FACTORS])
        return own + self.shared**2 + self.software_age**2 * np.outer(AGED, AGED)
