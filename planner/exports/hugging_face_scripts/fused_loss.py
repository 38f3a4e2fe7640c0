"""The head and the cross-entropy for a few tokens at a time, in plain PyTorch: the logits are never held whole."""

from typing import Any

import torch
import torch.distributed as dist
from training import COMPUTE_DTYPE


def fuse_loss(model: Any, tp_group: Any = None) -> None:
    """The head then returns the loss. With a `tp_group`, its weight is split by vocabulary."""
    config, head = model.config, model.get_output_embeddings()
    labels: dict[str, torch.Tensor] = {}
    cap, scale = getattr(config, "final_logit_softcapping", None), 1 / getattr(config, "logits_scaling", 1)
    config.final_logit_softcapping, config.logits_scaling = None, 1  # or the model would apply them to the loss
    first_token = tp_group.rank() * -(-config.vocab_size // tp_group.size()) if tp_group else 0

    def head_and_loss(hidden: torch.Tensor) -> torch.Tensor:
        weight = head.weight.to_local() if tp_group else head.weight
        rows = (hidden if scale == 1 else hidden * scale).flatten(0, 1).to(COMPUTE_DTYPE)
        with torch.autocast(hidden.device.type, enabled=False):
            return FusedLoss.apply(
                rows, weight.to(COMPUTE_DTYPE), labels["next"].view(-1, 1) - first_token, cap, tp_group
            )

    head.forward, model.loss_function = head_and_loss, lambda logits, *_, **__: logits
    model.register_forward_pre_hook(lambda *call: labels.update(next=call[2]["shift_labels"]), with_kwargs=True)


class FusedLoss(torch.autograd.Function):
    """The mean over all rows: no label is masked. Forward makes both gradients, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, rows: Any, weight: Any, labels: Any, cap: float | None, group: Any) -> torch.Tensor:
        (width, hidden), loss = weight.shape, rows.new_zeros((), dtype=torch.float32)
        to_rows, to_weight = torch.empty_like(rows), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        size = -(-len(rows) * hidden // width)  # so that a part's logits take as much memory as all the rows
        for part, wanted, to_part in zip(rows.split(size), labels.split(size), to_rows.split(size), strict=True):
            held, wanted = (wanted >= 0) & (wanted < width), wanted.clamp(0, width - 1)
            logits = part @ weight.T
            slope = 1 - logits.div_(cap).tanh_().square() if cap else None
            log_probabilities = (logits.mul_(cap) if cap else logits).log_softmax(-1, dtype=torch.float32)
            if group:
                log_probabilities += _log_share(logits[:, :1] - log_probabilities[:, :1], group)
            chosen = log_probabilities.gather(1, wanted)
            loss -= (chosen * held).sum()
            to_logits = torch.exp(log_probabilities, out=logits)
            to_logits.scatter_(1, wanted, torch.where(held, chosen.expm1(), chosen.exp()).to(logits.dtype))
            torch.mm(to_logits if slope is None else to_logits.mul_(slope), weight, out=to_part)
            if to_weight is not None:
                to_weight.addmm_(to_logits.T, part)
        if group:
            dist.all_reduce(loss, group=group)
            dist.all_reduce(to_rows, group=group)
        ctx.gradients = to_rows, to_weight
        return loss / len(rows)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return *(it if it is None else it.mul_(scale / len(gradients[0])) for it in gradients), None, None, None


def _log_share(log_sums: torch.Tensor, group: Any) -> torch.Tensor:
    """Of each row's probability, that lies on this rank."""
    gathered = [torch.empty_like(log_sums) for _ in range(group.size())]
    dist.all_gather(gathered, log_sums, group=group)
    return log_sums - torch.stack(gathered).logsumexp(0)
