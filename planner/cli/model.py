"""`meshplan model`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from ...models.architecture.model import Architecture
from ...models.architecture.summary import DEFAULT_SEQ_LEN, ModelSummary, model_summary
from ...models.layers.attention import Attention
from .common import JsonOption, number, print_facts, print_heading, print_json, print_note


def command(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="NAME_OR_PATH",
            help="A built-in name, a config.json or its folder, or a Hub id.",
            show_default=False,
        ),
    ],
    seq_len: Annotated[str, typer.Option(metavar="N", help="The context for the FLOPs.")] = str(DEFAULT_SEQ_LEN),
    as_json: JsonOption = False,
) -> None:
    """Parameters, FLOPs and shapes of one model.

    Parameters are counted as transformers counts them, with multi-token prediction (MTP) apart. FLOPs are causal.
    """
    from ...models.base.fields import Reading, validate
    from ...models.catalogue import load_model
    from ...models.jobs.job import Train

    reading = Reading()
    tokens = validate(Train, {"seq_len": seq_len, "global_batch_size": 1}, reading).seq_len
    model = load_model(reference, notes=reading.notes)
    summary = model_summary(model, tokens)
    if as_json:
        print_json(summary.model_dump())
    else:
        _print_model(model, summary)
    for note in reading.notes:
        print_note(note)


def _print_model(model: Architecture, summary: ModelSummary) -> None:
    facts = [
        ("Parameters", f"{summary.total_params:,}"),
        ("Active", f"{summary.active_params:,} a token"),
        ("Forward", f"{number(summary.forward_flops_per_token / 1e9, 4)} GFLOPs a token at {summary.seq_len:,}"),
        ("Layers", f"{model.num_layers}" + (f", {summary.moe_layers} with experts" if model.experts else "")),
        ("Hidden size", f"{model.hidden_size:,}"),
        ("Vocabulary", f"{model.vocab_size:,}" + (", embeddings tied" if model.tied_embeddings else "")),
        *_mixers(model),
    ]
    if any(layer.dense for layer in model.layers):
        facts.append(("Dense MLP", f"{model.mlp_size:,}" + (", gated" if model.gated_mlp else "")))
    if experts := model.experts:
        shared = f"; shared {experts.shared_mlp_size:,}" if experts.shared_mlp_size else ""
        shared += f"; in a latent of {experts.latent_size:,}" if experts.latent_size else ""
        facts.append(("Experts", f"{experts.count} of size {experts.mlp_size:,}, {experts.top_k} a token{shared}"))
    if model.hyper_connections:
        facts.append(("Residual", f"{model.streams} streams"))
    if rows := sum(layer.ngram_rows for layer in model.layers):
        facts.append(("N-gram tables", f"{rows:,} rows"))
    if embedding := model.per_layer_embedding:
        facts.append(("Layer embeddings", f"{embedding.width:,} for each layer"))
    if model.mtp_layers:
        facts.append(("MTP layers", f"{model.mtp_layers}, with {summary.mtp_params:,} more parameters"))
    print_heading(f"{model.name} ({model.family})")
    print_facts(facts)


def _mixers(model: Architecture) -> Iterator[tuple[str, str]]:
    """A line for each kind, with its number of layers unless every layer has it."""

    def counted(count: int, shapes: str) -> str:
        return shapes if count == model.num_layers else f"{count} layer{'s' * (count != 1)}: {shapes}"

    for attention in model.attentions:
        layers = [layer for layer in model.layers if model.attention_of(layer) == attention]
        heads = _heads(attention)
        if windows := [layer.window for layer in layers if layer.window]:
            heads += f"; {len(windows)} layers see {' or '.join(map('{:,}'.format, sorted(set(windows))))} tokens"
        if layers:
            yield "Attention", counted(len(layers), heads)
    counts = Counter(layer.mixer for layer in model.layers)
    if delta := model.gated_delta:
        heads = f"{delta.key_heads} key heads of {delta.key_dim}, {delta.value_heads} value heads of {delta.value_dim}"
        yield "Gated DeltaNet", counted(counts["gated_delta"], heads)
    if kimi := model.kimi_delta:
        yield "Kimi delta", counted(counts["kimi_delta"], f"{kimi.heads} heads of {kimi.head_dim}")
    if mamba := model.mamba2:
        heads = f"{mamba.heads} heads of {mamba.head_dim}, state size {mamba.state_size}, groups {mamba.groups}"
        yield "Mamba-2", counted(counts["mamba2"], heads)


def _heads(attention: Attention) -> str:
    heads = f"{attention.num_heads} heads of {attention.head_dim}"
    if latent := attention.latent:
        heads += f", latent (MLA) with KV rank {latent.kv_rank:,}"
    elif attention.borrows_kv:
        heads += ", with an earlier layer's keys and values"
    else:
        heads += f", {attention.num_kv_heads} KV heads"
    if attention.compressed and attention.compressed.ratio:
        heads += f", past compressed {attention.compressed.ratio}:1"
    if indexer := attention.indexer:
        heads += f", top {indexer.top_k:,} keys by {'an earlier' if indexer.borrowed else 'an'} indexer"
    return heads
