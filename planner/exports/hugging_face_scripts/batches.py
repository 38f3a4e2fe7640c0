"""The data: random tokens, or the documents of a text file."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from training import FOLDER, PLAN

# Yours, from your_settings.sh.
DATA_PATH = os.environ["DATA_PATH"]
TOKENIZER = os.environ["TOKENIZER"]


def batches(dp_rank: int, dp_size: int, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
    """Micro-batches of whole sequences, without end. Ranks that share a `dp_rank` get the same ones."""
    vocab_size = transformers.AutoConfig.from_pretrained(FOLDER).vocab_size
    shape = PLAN.micro_batch_size, PLAN.seq_len + 1
    text = _text_tokens(dp_rank, dp_size, vocab_size) if DATA_PATH else None
    dice, columns = torch.Generator().manual_seed(dp_rank), torch.arange(shape[1]).expand(shape)
    while True:
        if text is None:
            tokens, positions = torch.randint(vocab_size, shape, generator=dice), columns % (PLAN.document_len or 1)
        else:
            tokens, positions = torch.tensor(list(itertools.islice(text, shape[0] * shape[1]))).T.reshape(2, *shape)
        # `labels` asks the model for a loss, and `shift_labels` is what it scores.
        batch = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:], "shift_labels": tokens[:, 1:]}
        if PLAN.document_len:  # transformers keeps documents apart where the positions start again
            batch["position_ids"] = positions.minimum(columns)[:, :-1]
        elif PLAN.cp > 1:
            batch["position_ids"] = columns[:, :-1]
        yield {name: it.contiguous().to(device, non_blocking=True) for name, it in batch.items()}


def _text_tokens(dp_rank: int, dp_size: int, vocab_size: int) -> Iterator[tuple[int, int]]:
    """The tokens of this rank's lines, over and over, with their positions. The tokenizer's end token ends a line."""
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
                yield from zip(tokenizer.encode(line.rstrip("\n")) + end, itertools.count())
        if not found:
            raise SystemExit(f"DATA_PATH needs at least {dp_size} lines of text: one for each data-parallel rank.")
