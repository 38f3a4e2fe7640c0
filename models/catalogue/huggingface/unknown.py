"""A family that no reader knows: transformers builds it in another process, and its modules are mapped onto ours."""

import json
import os
import subprocess
import sys
from functools import lru_cache
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

from ...architecture.counts import parameter_counts
from ...architecture.model import Architecture
from ...base.fields import Reading
from ...base.limits import MAX_JOB_BYTES, check_limit
from ...base.messages import printable
from .config import Config
from .defaults import numerics_of
from .mapping import map_model
from .mapping_parts import Unmapped
from .own_config import COUNTED_PARAMS, plain_config
from .refusals import unknown_family

BUILD_TIMEOUT_S = 120
_BUILDER = "meshplan.kernels.meta_model"  # it imports torch, which planning never does
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}


def read_unknown_family(
    keys: dict[str, Any], stated: object, field: str, name: str, reading: Reading, may_build: bool
) -> Architecture:
    plain = plain_config(keys)
    if field != "model_type" or not isinstance(plain.get("model_type"), str):
        raise unknown_family(keys, stated, field, "transformers can build it only by its model_type")
    if not may_build:
        raise unknown_family(keys, stated, field, "it has no reader, and no model code is run here")
    if not (find_spec("transformers") and find_spec("torch")):
        raise unknown_family(
            keys, stated, field, "it has no reader, and transformers with PyTorch, which may build it, is not installed"
        )
    config = Config(keys, {}, reading)
    for key in ("num_hidden_layers", "num_experts"):  # building takes time for each
        if not isinstance(config.get(key), list):
            config.optional_count(key)
    text = json.dumps(plain)
    check_limit(len(text), MAX_JOB_BYTES // 2, "bytes for the config of an unknown family")
    try:
        built = _build(text)
        model = map_model(built, name, plain["model_type"])
    except Unmapped as error:
        raise unknown_family(keys, stated, field, printable(str(error))) from None
    total = parameter_counts(model).total
    config.note(
        f"{model.family} has no reader here, so {built['release']} built it on the meta device; its modules map onto "
        f"known layer kinds with the same {total:,} parameters, and are priced as those"
    )
    if config.get("num_nextn_predict_layers"):
        config.note("its multi-token prediction layers were left out, as transformers does not build them")
    numerics = numerics_of(model).model_copy(update={"own_config": text, "family_keys": ((COUNTED_PARAMS, total),)})
    return model.model_copy(update={"numerics": numerics})


@lru_cache(maxsize=16)  # a batch names the same model many times
def _build(config_json: str) -> dict[str, Any]:
    with TemporaryDirectory() as empty:  # Python would import from a model's folder, if it ran there
        try:
            done = subprocess.run(
                [sys.executable, "-m", _BUILDER],
                input=config_json,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=empty,
                env=os.environ | _OFFLINE,
                timeout=BUILD_TIMEOUT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unmapped(f"transformers did not build it within {BUILD_TIMEOUT_S} s") from None
    try:
        built = json.loads(done.stdout)
    except ValueError:
        reason = done.stderr.strip().rpartition("\n")[2][:200] or f"exit status {done.returncode}"
        raise Unmapped(f"transformers stopped while building it: {reason}") from None
    if "problem" in built:
        raise Unmapped(built["problem"])
    return built
