"""The parts of train.py that do not depend on the framework: the plan, the model and the log."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.activations import XIELUActivation

FOLDER = Path(__file__).parent
PLAN = SimpleNamespace(**json.loads((FOLDER / "plan.json").read_text()))
COMPUTE_DTYPE = {"fp32": torch.float32, "fp16": torch.float16}.get(PLAN.precision, torch.bfloat16)

# Yours, from your_settings.sh.
TRAIN_STEPS = int(os.environ["TRAIN_STEPS"])
LEARNING_RATE = float(os.environ["LEARNING_RATE"])


def new_model(dtype: torch.dtype) -> Any:
    """The model of config.json with random weights, on the default device."""
    for package in PLAN.scan_packages:  # transformers takes them if it finds them, and else does without
        if not PLAN.fused_scans:
            sys.modules[package] = None  # type: ignore[assignment]
        elif torch.cuda.is_available():
            importlib.import_module(package)
    config = transformers.AutoConfig.from_pretrained(FOLDER, use_cache=False)
    listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # Mistral 4 is not
    builder: Any = transformers.AutoModelForCausalLM if listed else transformers.AutoModelForPreTraining
    model = builder.from_config(config, attn_implementation=PLAN.attention, dtype=dtype)
    if PLAN.recomputed_layers:
        # transformers has renamed it, and will drop the old name.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    for index, layer in enumerate(layers_of(model)):
        layer.gradient_checkpointing = index < PLAN.recomputed_layers
        if index < PLAN.offloaded_layers:
            layer._gradient_checkpointing_func = _checkpoint_on_host
        if PLAN.compiled:
            layer.compile()
    return model.train()


def _checkpoint_on_host(layer: Callable[..., Any], hidden: torch.Tensor, *others: Any, **named: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=not hidden.is_cpu):
        return checkpoint(lambda hidden: layer(hidden, *others, **named), hidden, use_reentrant=False)


def layers_of(model: Any) -> Any:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def drawn_layers(model: Any, device: torch.device) -> Iterator[Any]:
    """Fills a model of the meta device, and yields each layer, so that it can be made smaller before the next."""
    layers = layers_of(model)
    waiting = list(layers)
    del layers[:]
    model.to_empty(device=device).tie_weights()
    model.initialize_weights()
    for layer in waiting:
        layers.append(layer.to_empty(device=device).apply(model._init_weights).apply(_restore_activation))
        yield layer


def _restore_activation(module: torch.nn.Module) -> None:
    """transformers sets xIELU's weights only as it makes them."""
    if isinstance(module, XIELUActivation):
        module.load_state_dict(XIELUActivation().state_dict())


def train(step: Callable[[], torch.Tensor], device: torch.device) -> None:
    """Runs `step`, which returns its loss. Logs the mean loss, and the most time and memory that any rank took."""
    for number in range(1, TRAIN_STEPS + 1):
        start_s = time.perf_counter()
        loss = step().item()  # waits for the device
        time_s, peaks = time.perf_counter() - start_s, [0, 0]
        if device.type != "cpu":
            peaks = [torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()]
        mean, most = torch.tensor(loss, device=device), torch.tensor([time_s, *peaks], device=device)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(mean.div_(torch.distributed.get_world_size()))
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        if os.environ.get("RANK", "0") == "0":
            memory = f"peak_allocated_gib {most[1] / 2**30:.2f} | peak_reserved_gib {most[2] / 2**30:.2f}"
            print(f"step {number} | loss {mean:.4f} | step_time_s {most[0]:.4f} | {memory}", flush=True)


def leave() -> None:
    """Call it once the model is gone: if DDP drops the last reference to a gloo group, it can deadlock."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
