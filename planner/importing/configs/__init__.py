"""The configs of training tools other than Megatron-LM, and the commands that start them."""

from .commands import read_command
from .documents import read_config, read_mapping

__all__ = ["read_command", "read_config", "read_mapping"]
