"""The parts of train.py that do not depend on the framework: the plan, the model, the data and the log."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

FOLDER = Path(__file__).parent
PLAN = SimpleNamespace(**json.loads((FOLDER / "plan.json").read_text()))
COMPUTE_DTYPE = {"fp32": torch.float32, "fp16": torch.float16}.get(PLAN.precision, torch.bfloat16)
LOSS_ROWS = 512  # of logits, that the fused loss holds in fp32 at a time

# Yours, from your_settings.sh.
TRAIN_STEPS = int(os.environ["TRAIN_STEPS"])
LEARNING_RATE = float(os.environ["LEARNING_RATE"])
DATA_PATH = os.environ["DATA_PATH"]
TOKENIZER = os.environ["TOKENIZER"]


def new_model(dtype: torch.dtype) -> Any:
    """The model of config.json with random weights, on the default device."""
    config = transformers.AutoConfig.from_pretrained(FOLDER, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=PLAN.attention, dtype=dtype)
    if PLAN.recomputed_layers:
        # transformers has renamed it, and will drop the old name.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    for index, layer in enumerate(layers_of(model)):
        layer.gradient_checkpointing = index < PLAN.recomputed_layers
        if PLAN.compiled:
            layer.compile()
    return model.train()


def layers_of(model: Any) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


class FusedLoss(torch.autograd.Function):
    """The mean cross-entropy. Its gradient overwrites the logits, so that they are held once and never in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = logits.new_zeros((), dtype=torch.float32)
        ctx.gradient, ctx.count = logits.detach(), (labels >= 0).sum()
        all_rows = ctx.gradient.view(-1, logits.shape[-1])
        for rows, wanted in zip(all_rows.split(LOSS_ROWS), labels.reshape(-1, 1).split(LOSS_ROWS), strict=True):
            counted, wanted = wanted >= 0, wanted.clamp(min=0)  # transformers masks a label with -100
            log_probabilities = rows.log_softmax(-1, dtype=torch.float32)
            chosen = log_probabilities.gather(1, wanted)
            loss -= (chosen * counted).sum()
            torch.exp(log_probabilities, out=rows)
            rows.scatter_(1, wanted, chosen.expm1().to(rows.dtype))
        ctx.counted = (labels >= 0).unsqueeze(-1)
        return loss / ctx.count

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_((ctx.counted * scale / ctx.count).to(gradient.dtype)), None


def fuse_loss(model: Any) -> None:
    forward = model.forward
    model.loss_function = lambda logits, *_, shift_labels, **__: FusedLoss.apply(logits, shift_labels)
    model.forward = lambda **batch: transformers.modeling_outputs.CausalLMOutput(loss=forward(**batch).loss)


def batches(dp_rank: int, dp_size: int, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
    """Micro-batches without end. Ranks that share a `dp_rank` get the same ones."""
    vocab_size = transformers.AutoConfig.from_pretrained(FOLDER).vocab_size
    shape = PLAN.micro_batch_size, PLAN.seq_len + 1
    text = _text_tokens(dp_rank, dp_size, vocab_size) if DATA_PATH else None
    dice = torch.Generator().manual_seed(dp_rank)
    while True:
        if text is None:
            tokens = torch.randint(vocab_size, shape, generator=dice)
        else:
            tokens = torch.tensor(list(itertools.islice(text, shape[0] * shape[1]))).view(shape)
        inputs, labels = tokens[:, :-1].contiguous().to(device), tokens[:, 1:].contiguous().to(device)
        # `labels` asks the model for a loss, and `shift_labels` is what it scores.
        yield {"input_ids": inputs, "labels": labels, "shift_labels": labels}


def _text_tokens(dp_rank: int, dp_size: int, vocab_size: int) -> Iterator[int]:
    """This rank's lines of the file, over and over, each ended by the tokenizer's end token."""
    if not TOKENIZER:
        raise SystemExit("DATA_PATH needs a TOKENIZER: set it in your_settings.sh.")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    if len(tokenizer) > vocab_size:
        raise SystemExit(f"TOKENIZER has {len(tokenizer)} tokens, but the model only {vocab_size}: name its own.")
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    while True:
        found = False
        with Path(DATA_PATH).open(encoding="utf-8") as lines:
            for line in itertools.islice(filter(str.strip, lines), dp_rank, None, dp_size):
                found = True
                yield from tokenizer.encode(line.rstrip("\n")) + end
        if not found:
            raise SystemExit(f"DATA_PATH needs at least {dp_size} lines of text: one for each data-parallel rank.")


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
