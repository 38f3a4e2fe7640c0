"""Watches a rank through PyTorch's global hooks, and writes what it saw beside train.py."""

import json
import os
from collections import Counter
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedModel

MOMENTS = ("exp_avg", "momentum_buffer", "state1")  # Adam's, Muon's and bitsandbytes'


def local(parameter):
    """What this rank stores of it."""
    parameter = getattr(parameter, "ds_tensor", parameter)
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).detach()


class Observer:
    def __init__(self):
        self.model, self.passes, self.seen = None, Counter(), {}
        self.hook = torch.nn.modules.module.register_module_forward_pre_hook(self.before_forward)
        register_optimizer_step_post_hook(self.after_update)

    def before_forward(self, module, _):
        if not isinstance(module, PreTrainedModel):
            return
        self.model = module
        self.hook.remove()
        weights = [it for name, it in module.named_parameters() if not name.endswith("bias")]
        matrices = [it for it in weights if len(getattr(it, "ds_shape", it.shape)) > 1]
        self.seen["spreads"] = [local(it).float().std().item() for it in matrices if local(it).numel() > 100]
        self.seen["parameters"] = sum(local(it).numel() for it in module.parameters())
        trained = [it for it in module.parameters() if it.requires_grad]
        self.seen["all_parameters"] = sum(getattr(it, "ds_numel", it.numel()) for it in module.parameters())
        in_fp8 = [it for it in module.modules() if type(it).__name__ == "Float8Linear"]
        self.seen["fp8_scales"] = [it.config.cast_config_input.scaling_granularity.value for it in in_fp8]
        self.seen["trainable"] = sum(getattr(it, "ds_numel", it.numel()) for it in trained)
        self.seen["trained_dtypes"] = sorted({str(it.dtype) for it in trained})
        self.frozen = [(it, local(it).flatten().clone()) for it in module.parameters() if not it.requires_grad]
        self.seen["modules"] = sorted({type(it).__name__ for it in module.modules()})
        self.seen["attention"] = module.config._attn_implementation
        units = [it for it in module.modules() if isinstance(it, FSDPModule)]
        self.seen["fsdp_units"] = len(units)
        self.seen["reduces_in"] = sorted({str(it._get_fsdp_state()._mp_policy.reduce_dtype) for it in units})
        module.get_output_embeddings().register_forward_hook(self.after_head, prepend=True)
        module.register_forward_hook(self.after_model)
        module.get_input_embeddings().register_forward_pre_hook(self.before_embedding)
        layers = next(it for it in module.modules() if isinstance(it, torch.nn.ModuleList))
        for index, layer in enumerate(layers):
            next(layer.children()).register_forward_pre_hook(lambda *_, index=index: self.count(index))
        if experts := getattr(getattr(layers[-1], "mlp", None), "experts", None):
            experts.register_forward_pre_hook(self.before_experts)

    def before_experts(self, _, arguments):
        if len(arguments) > 1 and torch.is_tensor(arguments[1]) and not arguments[1].is_floating_point():
            self.seen["expert_loads"] = arguments[1].flatten().bincount(minlength=4).tolist()

    @torch.compiler.disable
    def count(self, layer_index):
        self.passes[layer_index] += 1

    def before_embedding(self, _, arguments):
        self.seen.setdefault("batches", []).append(local(arguments[0]).tolist())

    def after_head(self, _module, _arguments, logits):
        self.seen["computes_in"] = str(logits.dtype)

    def after_model(self, _module, _arguments, output):
        self.seen["returns_logits"] = output.logits is not None and output.logits.numel() > 1

    def after_update(self, optimizer, *_):
        states = [state for state in optimizer.state.values() if "exp_avg" in state]
        self.seen["optimized"] = sum(local(state["exp_avg"]).numel() for state in states)
        self.seen["squared_moments"] = sum(local(state["exp_avg"]).double().square().sum().item() for state in states)
        self.seen["summed_moments"] = sum(local(state["exp_avg"]).double().abs().sum().item() for state in states)
        moments = [state[key] for state in optimizer.state.values() for key in MOMENTS if key in state]
        if moments:
            self.seen.setdefault("optimizers", {})[type(optimizer).__name__] = sorted({str(it.dtype) for it in moments})
        for group in optimizer.param_groups[:1]:
            self.seen["learning_rate"] = group["lr"]

    def save(self):
        if self.model is not None:
            self.seen["passes"] = [self.passes[index] for index in range(len(self.passes))]
            self.seen["checksum"] = sum(local(it).double().sum().item() for it in self.model.parameters())
            self.seen["frozen_moved"] = any(
                not local(it).flatten().view(torch.uint8).equal(was.view(torch.uint8)) for it, was in self.frozen
            )
            self.seen["compiled_graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(self.seen))
