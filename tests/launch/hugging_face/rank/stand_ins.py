"""All that stands in for a GPU. The pages under docs/exports list each."""

import importlib
import os


def for_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # An optional all-reduce through shared memory, which takes minutes to compile.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def for_accelerate():
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # so DDP gets no device_ids
    if "LOCAL_RANK" in os.environ:  # on CPUs, accelerate would ignore its FSDP settings
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)


def for_inductor():
    import torch

    torch.compiler.set_stance(force_backend="aot_eager")  # traces both passes, but builds no C++
