"""`python -m meshplan.kernels.meta_model`: what transformers builds from the config on stdin, as JSON on stdout.

The model is built and run once on the meta device, so it takes no memory for weights. Only transformers' own classes
are used. This reports what it sees, and judges nothing: models/catalogue/huggingface/mapping.py does that.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any

from .extra import torch

MAX_MEMORY_BYTES = 8 * 2**30
_TOKENS = 8
_FAR = 2**22 - 1  # a position past any window, and the last of a chunk whose length is a power of two
_PROBE = "meshplan_probe"


class _Trace:
    """Each module's calls in order, by its name, and what attention and experts were given."""

    def __init__(self, model: torch.nn.Module):
        self.names = {module: name for name, module in model.named_modules()}
        self.calls: list[dict[str, Any]] = []
        self._inputs: list[Any] = []  # kept alive, so that equal ids are one tensor
        for module in self.names:
            own = dict(module.named_parameters(recurse=False))
            if any(weight.ndim == 3 for weight in own.values()) and "down_proj" in own:
                module.forward = partial(self._experts, module)
            elif "A_log" in own or hasattr(getattr(module, "forget_gate", None), "A_log"):  # a scan reads its data
                module.forward = partial(self._scan, module)
            elif own or not any(module.children()):
                module.register_forward_hook(self._called)

    def _record(self, module: torch.nn.Module, kind: str, **facts: Any) -> None:
        self.calls.append({"name": self.names[module], "class": type(module).__name__, "kind": kind, **facts})

    def _called(self, module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        first = inputs[0] if inputs else None
        self._inputs.append(first)
        widths = [each.shape[-1] if isinstance(each, torch.Tensor) and each.ndim else 0 for each in (first, output)]
        self._record(module, "module", inputs=widths[0], outputs=widths[1], reads=id(first))

    def _experts(self, module: torch.nn.Module, hidden: Any, chosen: Any, *_: Any, **__: Any) -> Any:
        activation = type(getattr(module, "act_fn", None)).__name__
        self._record(module, "experts", top_k=chosen.shape[-1], inputs=hidden.shape[-1], activation=activation)
        return hidden

    def _scan(self, module: torch.nn.Module, *inputs: Any, **named: Any) -> Any:
        self._record(module, "scan", sizes={key: value for key, value in vars(module).items() if type(value) is int})
        return inputs[0] if inputs else named["hidden_states"]

    def attend(
        self, module: torch.nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> Any:
        mask = attention_mask
        self._record(
            module,
            "attention",
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=query.shape[-1],
            value_dim=value.shape[-1],
            softcap=bool(options.get("softcap")),
            sinks=options.get("s_aux") is not None,
            dropout=bool(options.get("dropout")),
            mask=mask.seen if isinstance(mask, _Mask) and query.shape[2] == key.shape[2] == _TOKENS else None,
            sizes={name: size for name, size in vars(module).items() if type(size) is int},
        )
        return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[-1]), None


class _Mask:
    """Stands in for a mask, and holds what two neighbouring queries far into a sequence can see."""

    def __init__(self, mask_function: Callable[..., Any], **_: Any):
        zero, keys = torch.tensor(0), torch.arange(_FAR + 3)
        rows = [mask_function(zero, zero, torch.tensor(query), keys) for query in (_FAR, _FAR + 1)]
        self.seen = {"keys": [int(row.sum()) for row in rows], "causal": not rows[0][_FAR + 1 :].any(), "of": _FAR + 1}


def _scales_in_fp32(model: torch.nn.Module) -> bool:
    """Whether the last norm multiplies by its weight before it casts back."""
    norms: list[Any] = [
        each for each in model.modules() if "RMSNorm" in type(each).__name__ and hasattr(each, "weight")
    ]
    with suppress(Exception):
        hidden = torch.empty(1, len(norms[-1].weight), dtype=torch.bfloat16, device="meta", requires_grad=True)
        return type(norms[-1].to(torch.bfloat16)(hidden).grad_fn).__name__.startswith("ToCopy")
    return False


def describe(keys: dict[str, Any]) -> dict[str, Any]:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    release = f"transformers {transformers.__version__}"
    if keys["model_type"] not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return {"problem": f"{release} has no causal language model of that type"}
    try:
        config = transformers.AutoConfig.for_model(**keys)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False).train()
    except Exception as error:  # a config class raises what it likes
        return {"problem": f"{release} cannot build it: {_reason(error)}"}
    found = {
        "release": release,
        "config": {key: value for key, value in config.to_dict().items() if isinstance(value, int | float | str)},
        "shapes": {name: list(weight.shape) for name, weight in model.named_parameters()},
        "layers": next((name for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)), None),
        "causal": all(getattr(each, "is_causal", True) for each in model.modules()),
        "rotary": any("Rotary" in type(each).__name__ for each in model.modules()),
    }
    trace = _Trace(model)
    transformers.AttentionInterface.register(_PROBE, trace.attend)
    transformers.AttentionMaskInterface.register(_PROBE, _Mask)
    try:
        config._attn_implementation = _PROBE
        with torch.no_grad():
            # The mask is on the CPU, since some models look at its values.
            tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
            model(input_ids=tokens, attention_mask=torch.ones(1, _TOKENS, dtype=torch.long), use_cache=False)
    except Exception as error:
        reason = _reason(error)
        found["stopped"] = "it has attention code of its own" if _Mask.__name__ in reason else reason
    return found | {"calls": list(trace.calls), "fp32_norm": _scales_in_fp32(model)}


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def main() -> None:
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with redirect_stdout(sys.stderr):
        found = describe(json.load(sys.stdin))
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
