"""Prints the bytes a token that the recipe's last layer leaves allocated after forward, under the recipe's remat."""

import sys
import weakref

import stand_ins
import torch


class Attention(torch.autograd.Function):
    """Saves what a fused kernel does: its inputs, its output and a log-sum-exp."""

    @staticmethod
    def forward(context, query, key, value):
        output, lse = query.new_zeros(*query.shape[:2], value.shape[2]), torch.zeros(query.shape[:2])
        context.save_for_backward(query, key, value, output, lse)
        return output, lse


stand_ins._attention = lambda query, key, value, *_: Attention.apply(query, key, value)
stand_ins.install()

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._grouped_mm.default:  # the experts are not initialised, and only sizes matter
            result = args[0].new_zeros(len(args[0]), args[1].shape[-1])
        else:
            result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        return result


def live_bytes(folder, tokens):
    """How much more is allocated once the last layer has run than before it."""
    sys.modules.pop("meshplan_recipe", None)
    sys.path.insert(0, folder)
    config = ConfigLoader().load(["--module", "meshplan_recipe", "--config", "recipe"])
    model = config.model.build()
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, dtype=torch.bfloat16) * 0.02
    if config.activation_remat:
        config.activation_remat.apply(model)
    allocations, marks, layer = Allocations(), [], list(model.layers.values())[-1]
    layer.register_forward_pre_hook(lambda *_: marks.append(sum(allocations.sizes.values())))
    layer.register_forward_hook(lambda *_: marks.append(sum(allocations.sizes.values())))
    positions = torch.arange(tokens)
    metadata = model._get_attention_metadata(positions)
    with allocations:
        model(positions % 7, positions, metadata, aux_loss_denominators=torch.tensor([tokens]))
    return marks[1] - marks[0]


for path in sys.argv[1:]:
    print((live_bytes(path, 128) - live_bytes(path, 64)) / 64)
