"""Calendar time: the run with checkpoints, failures and restarts."""

from math import exp, expm1

from ..architecture.counts import parameter_counts
from ..base.errors import InputError
from ..base.values import SECONDS_PER_DAY
from ..jobs.job import Reliability
from ..workload.workload import Workload

SECONDS_PER_YEAR = 365.25 * SECONDS_PER_DAY
CHECKPOINT_BYTES_PER_PARAMETER = 12  # fp32 weights and Adam's two moments
HOPELESS_FAILURES = 20  # expected within one checkpoint and restart


def workload_goodput(workload: Workload, num_gpus: int) -> tuple[float | None, float]:
    """`best_goodput` with a checkpoint of every parameter that the framework trains."""
    if workload.reliability is None:
        return None, 1.0
    counts = parameter_counts(workload.model)
    return best_goodput(workload.reliability, num_gpus, counts.total + (counts.mtp if workload.setup.mtp_layers else 0))


def best_goodput(reliability: Reliability, num_gpus: int, parameters: int) -> tuple[float | None, float]:
    """The best seconds of training between checkpoints, and the share of calendar time that is then training.

    Failures are independent and may also strike a checkpoint or a restart. With a mean time M between them, an
    interval T and its checkpoint C take M e^(R/M) (e^((T+C)/M) - 1) on average (Daly 2006).
    """
    if reliability.failures_per_gpu_year == 0:
        return None, 1.0
    between_s = SECONDS_PER_YEAR / (reliability.failures_per_gpu_year * num_gpus)
    checkpoint = CHECKPOINT_BYTES_PER_PARAMETER * parameters / (reliability.checkpoint_gb_per_s * 1e9) / between_s
    restart = reliability.restart_s / between_s
    if checkpoint + restart > HOPELESS_FAILURES:
        raise InputError(
            f"{num_gpus:,} GPUs fail every {between_s:.3g} s, too often to restart and write one checkpoint",
            field="reliability",
            fix="Check the units: failures a year for one GPU, GB/s for the whole job, and seconds.",
        )
    from scipy.special import lambertw  # slow to import, and few jobs need it

    # Near the branch point Lambert's W loses its digits, and Young's square root is exact enough.
    interval = (2 * checkpoint) ** 0.5 if checkpoint < 1e-9 else 1 + lambertw(-1 - expm1(-checkpoint - 1)).real
    return float(interval * between_s), float(interval / (exp(restart) * expm1(interval + checkpoint)))
