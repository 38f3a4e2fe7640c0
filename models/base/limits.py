"""Limits on input, each well above real use. Past one, input is refused by name before any work starts."""

from .errors import InputError
from .values import MIB

MAX_JOB_BYTES = MIB // 4
MAX_CONFIG_BYTES = 4 * MIB  # a quantised checkpoint's config may list every module
MAX_DATA_BYTES = 128 * MIB  # measured runs, batches and logs
MAX_NESTING = 32
MAX_YAML_ALIASES = 100
MAX_YAML_VALUES = 50_000  # with aliases expanded
MAX_KEYS = 1000  # of a section, a config or a table's header
MAX_LIST_LENGTH = 1000  # choices for one field
MAX_NAME_LENGTH = 200

MAX_LAYERS = 2048
MAX_WIDTH = 2**22  # hidden, MLP and vocabulary sizes
MAX_HEADS = 2**12
MAX_HEAD_DIM = 2**14
MAX_EXPERTS = 2**14
MAX_MTP_LAYERS = 16
MAX_POSITIONS = 2**30

MAX_GPUS = 2**20
MAX_SEQ_LEN = 2**24
MAX_GLOBAL_BATCH_SIZE = 2**20
MAX_TOTAL_TOKENS = 10**18
MAX_VPP = 64
MAX_CHUNKS = 2 * MAX_LAYERS
MAX_TOP = 1000
MAX_SWEEP_CELLS = 50_000


def check_limit(amount: int, limit: int, what: str, *, field: str | None = None, fix: str | None = None) -> None:
    if amount > limit:
        raise InputError(f"past the limit of {limit:,} {what}", field=field, fix=fix)


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise too_deep()


def too_deep() -> InputError:
    return InputError(f"past the limit of {MAX_NESTING} levels of nesting")
