"""Models and accelerators: the built-in ones, and readers for users' own."""

from .gpus import builtin_gpus, find_gpu, load_gpu
from .huggingface.defaults import numerics_notes, numerics_of
from .models import builtin_models, load_model, model_credit

__all__ = [
    "builtin_gpus",
    "builtin_models",
    "find_gpu",
    "load_gpu",
    "load_model",
    "model_credit",
    "numerics_notes",
    "numerics_of",
]
