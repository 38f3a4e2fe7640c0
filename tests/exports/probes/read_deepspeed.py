"""Reads configs with DeepSpeed's own DeepSpeedConfig."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

from deepspeed.runtime.config import DeepSpeedConfig


class Watched(dict):
    """DeepSpeed ignores a misspelt top-level key, so this records which ones it reads."""

    def get(self, key, *default):
        READ_KEYS.add(key)
        return super().get(key, *default)

    def __getitem__(self, key):
        READ_KEYS.add(key)
        return super().__getitem__(key)

    def __copy__(self):
        return self


def read(text, world):
    written = json.loads(text)
    pp, tp = written.get("pipeline", {}).get("stages", 1), written.get("tensor_parallel", {}).get("autotp_size", 1)
    mpu = SimpleNamespace(get_data_parallel_world_size=lambda: world // (tp * pp))
    config = DeepSpeedConfig(Watched(written), mpu)  # checks batch = micro-batch * accumulation * dp
    experts = config.expert_parallel_config
    return {
        "unread_keys": sorted(set(written) - READ_KEYS),
        "layout": {
            "dp": config.world_size,
            "tp": config.tensor_parallel_config.autotp_size or 1,
            "pp": 1 if config.pipeline["stages"] == "auto" else config.pipeline["stages"],
            "ep": experts.autoep_size if experts.enabled else 1,
            "zero": config.zero_optimization_stage,
            "micro_batch_size": config.train_micro_batch_size_per_gpu,
        },
        "global_batch_size": config.train_batch_size,
        "precision": "bf16" if config.bfloat16_config.enabled else "fp16" if config.float16_config.enabled else "fp32",
        "dp_overlap": config.zero_config.overlap_comm,
    }


READ_KEYS = set()
with mock.patch("deepspeed.comm.get_rank", return_value=0):
    print(json.dumps({name: read(**case) for name, case in json.load(sys.stdin).items()}))
