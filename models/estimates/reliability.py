"""Calendar time: the run with checkpoints, failures and restarts."""

from math import exp, expm1

from ..base.errors import InputError
from ..base.values import SECONDS_PER_DAY
from ..frameworks.state import DTYPE_BYTES
from ..jobs.job import Reliability
from ..memory.parameters import MATRICES, TRAINED, model_parameters
from ..workload.setup import Setup
from ..workload.workload import Workload

SECONDS_PER_YEAR = 365.25 * SECONDS_PER_DAY
HOPELESS_FAILURES = 20  # expected within one checkpoint and restart


def workload_goodput(workload: Workload, num_gpus: int) -> tuple[float | None, float]:
    if workload.reliability is None:
        return None, 1.0
    return best_goodput(workload.reliability, num_gpus, checkpoint_bytes(workload.setup))


def checkpoint_bytes(setup: Setup) -> int:
    """Each trained weight, as exactly as it is kept, and its moments. A frozen base is not written again."""
    optimizer, trained = setup.stack.optimizer, model_parameters(setup, TRAINED)
    moments = 2 * trained - (model_parameters(setup, MATRICES) if optimizer.name == "muon" else 0)
    weight_bytes = 4 if optimizer.master_weights else setup.stack.style.element_bytes
    return weight_bytes * trained + DTYPE_BYTES[optimizer.state_dtype] * moments


def best_goodput(reliability: Reliability, num_gpus: int, checkpoint_size_bytes: int) -> tuple[float | None, float]:
    """The best seconds of training between checkpoints, and the share of calendar time that is then training.

    Failures are independent and may also strike a checkpoint or a restart. With a mean time M between them, an
    interval T and its checkpoint C take M e^(R/M) (e^((T+C)/M) - 1) on average (Daly 2006).
    """
    if reliability.failures_per_gpu_year == 0:
        return None, 1.0
    between_s = SECONDS_PER_YEAR / (reliability.failures_per_gpu_year * num_gpus)
    checkpoint = checkpoint_size_bytes / (reliability.checkpoint_gb_per_s * 1e9) / between_s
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
