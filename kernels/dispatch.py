"""What every op shares: the choice of back end, argument checks, and the route to a kernel under torch.compile."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Literal

from .extra import INSTALL_HINT, torch
from .repeats import PLAIN_TENSORS, is_traced

Backend = Literal["triton", "portable", "torch"] | None

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def uses_triton(tensor: torch.Tensor, backend: Backend) -> bool:
    """Whether a call goes to Triton. A back end that was forced and cannot run is an error."""
    if backend is None:
        return tensor.is_cuda or not (tensor.is_cpu or tensor.is_mps or tensor.is_meta)
    if backend == "torch":
        return False
    if backend not in ("triton", "portable"):
        raise ValueError(f"backend must be None, 'triton', 'portable' or 'torch', not {backend!r}")
    if tensor.is_mps or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") != "1"):
        raise RuntimeError(
            f"backend={backend!r} cannot run on {tensor.device}: move the tensors to a GPU, use backend='torch', "
            "or start Python with TRITON_INTERPRET=1 to interpret the kernels on CPU tensors"
        )
    return True


def check_float(name: str, tensor: torch.Tensor, backend: Backend) -> None:
    """The references also take float64."""
    if tensor.dtype not in FLOAT_DTYPES and (tensor.dtype != torch.float64 or uses_triton(tensor, backend)):
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The precision that the references compute in: float32, or float64 for float64 inputs."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def kernel_op(module: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that allocates a kernel's outputs into one that also fills them.

    `jit/<module>.py` has a function of the same name that takes the arguments, then the outputs. It is imported on
    first use, so the references need no Triton, and is skipped when the first argument is empty. Whatever traces sees
    a custom op; an eager call goes around PyTorch's dispatcher, which takes longer than the router's kernels.
    """

    def decorate(allocate: Callable[..., Any]) -> Callable[..., Any]:
        name = allocate.__name__.lstrip("_")

        @functools.cache
        def load() -> Callable[..., None]:
            try:
                return getattr(importlib.import_module(f".jit.{module}", __package__), name)
            except ModuleNotFoundError as error:
                if error.name != "triton":
                    raise
                raise ModuleNotFoundError(f"{name} needs Triton; {INSTALL_HINT}", name="triton") from None

        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            if args[0].numel():
                load()(*args, *(outputs if type(outputs) is tuple else (outputs,)))
            return outputs

        schema = torch.library.infer_schema(allocate, mutates_args=())
        torch.library.custom_op(f"meshplan::{name}", run, mutates_args=(), schema=schema).register_fake(allocate)
        op = getattr(torch.ops.meshplan, name).default

        def call(*args: Any) -> Any:
            traced = is_traced() or type(args[0]) not in PLAIN_TENSORS
            return op(*args) if traced else run(*args)

        return call

    return decorate
