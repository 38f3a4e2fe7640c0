"""What each training framework stores, fuses, recomputes and refuses. One file each."""

from ..base.values import FrameworkName
from .base import Framework
from .deepspeed import DeepSpeed
from .generic import Generic
from .megatron import Megatron
from .torchtitan import Torchtitan
from .transformers import Transformers

FRAMEWORKS: dict[FrameworkName, Framework] = {
    framework.name: framework for framework in (Megatron(), Torchtitan(), DeepSpeed(), Transformers(), Generic())
}
