"""A short cut for eager calls that repeat an earlier one.

At a few hundred tokens, checking the arguments and planning the launch take several times as long as the router's
kernels run. They come out the same for the same shapes, strides, dtypes, alignments and settings. So a call that was
one launch on its own inputs and outputs is remembered, and its repeats only allocate and launch.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from itertools import starmap
from typing import Any, NamedTuple, TypeVar, cast

from .extra import torch

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SETTINGS = frozenset((int, float, str, type(None)))
_MOST_REMEMBERED = 4096  # each token count takes a place


class Launch(NamedTuple):
    pointers: list[int]
    again: Callable[[list[int]], None]  # the same launch on other memory


class _Repeat(NamedTuple):
    again: Callable[[list[int]], None]
    outputs: list[tuple[Any, ...]]  # the shape, strides and dtype of each
    is_tuple: bool


# While a call is watched, the kernels add their launches to this list.
watched_launches: ContextVar[list[Launch] | None] = ContextVar("watched_launches", default=None)
remembered: dict[tuple[Any, ...], _Repeat] = {}

# What torch.compile's own code allocates with, on the current device. It takes half the time of `torch.empty`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def is_traced() -> bool:
    """Whether PyTorch needs to see each op: in torch.compile, a dispatch mode such as fake tensors', or torch.func."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def in_forward_ad() -> bool:
    """Whether a tensor may carry a tangent, which `requires_grad` does not show."""
    return torch.autograd.forward_ad._current_level >= 0


def quick_to_repeat(function: Function) -> Function:
    """For an op whose first argument is a tensor, and whose launch depends on no tensor's values."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced() or in_forward_ad() or not (args and type(args[0]) in PLAIN_TENSORS and args[0].is_cuda):
            return function(*args, **kwargs)
        traits, pointers = [function, _current_device(), *kwargs], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind in _SETTINGS:
                traits += (kind, value)
            elif kind in PLAIN_TENSORS and not (value.requires_grad and torch.is_grad_enabled()):
                pointers.append(pointer := value.data_ptr())
                traits += (value.shape, value.stride(), value.dtype, value.device, pointer & 15)
            else:
                return function(*args, **kwargs)
        repeat = remembered.get(key := tuple(traits))
        if repeat is None:
            return _watch(key, pointers, functools.partial(function, *args, **kwargs))
        outputs = tuple(starmap(_allocate, repeat.outputs))
        pointers += map(torch.Tensor.data_ptr, outputs)
        repeat.again(pointers)
        return outputs if repeat.is_tuple else outputs[0]

    return cast(Function, call)


def _watch(key: tuple[Any, ...], input_pointers: list[int], call: Callable[[], Any]) -> Any:
    launches: list[Launch] = []
    token = watched_launches.set(launches)
    try:
        result = call()
    finally:
        watched_launches.reset(token)
    if len(launches) != 1:
        return result
    outputs = result if type(result) is tuple else (result,)
    # Other pointers mean that an input was copied first. Equal ones would not show which input went where.
    pointers = input_pointers + [output.data_ptr() for output in outputs]
    if launches[0].pointers == pointers and len(set(input_pointers)) == len(input_pointers):
        if len(remembered) >= _MOST_REMEMBERED:
            remembered.clear()
        layouts = [(tuple(output.shape), output.stride(), output.dtype) for output in outputs]
        remembered[key] = _Repeat(launches[0].again, layouts, type(result) is tuple)
    return result
