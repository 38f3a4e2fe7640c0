"""Takes configs the way `accelerate launch` does: into arguments, the environment, and then its plugins."""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands import launch
from accelerate.utils.launch import prepare_multi_gpu_env


def read(text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "accelerate.yaml")
        path.write_text(text)
        parser = launch.launch_command_parser()
        given = ["--config_file", str(path), "--main_process_ip", "127.0.0.1", "--main_process_port", "0", "train.py"]
        known = set(vars(parser.parse_args(given)))
        arguments, *_ = launch._validate_launch_command(parser.parse_args(given))
    found = {
        "unknown_keys": [key for key in set(vars(arguments)) - known if key.startswith(("fsdp_", "parallelism_"))],
        "processes": arguments.num_processes,
        "machines": arguments.num_machines,
        "precision": arguments.mixed_precision,
        "fsdp": None,
    }
    if arguments.use_fsdp:
        with mock.patch.dict(os.environ, prepare_multi_gpu_env(arguments)):
            plugin, mesh = FullyShardedDataParallelPlugin(), ParallelismConfig()
        found["fsdp"] = {
            "version": plugin.fsdp_version,
            "reshards": plugin.reshard_after_forward,
            "recomputes": plugin.activation_checkpointing,
            "shard_size": mesh.dp_shard_size,
            "total_size": mesh.total_size,
        }
    return found


print(json.dumps({name: read(text) for name, text in json.load(sys.stdin).items()}))
