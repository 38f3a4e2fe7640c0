"""`meshplan model`."""

from typing import Annotated

import typer

from ...models.architecture.model import Architecture
from ...models.architecture.summary import DEFAULT_SEQ_LEN, ModelSummary, model_summary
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
    attention = model.attention
    heads = f"{attention.num_heads} heads of {attention.head_dim}"
    if latent := attention.latent:
        heads += f", latent (MLA) with KV rank {latent.kv_rank:,}"
    else:
        heads += f", {attention.num_kv_heads} KV heads"
    if windows := sorted({layer.window for layer in model.layers if layer.window}):
        heads += f"; {summary.windowed_layers} layers see {' or '.join(map('{:,}'.format, windows))} tokens"
    facts = [
        ("Parameters", f"{summary.total_params:,}"),
        ("Active", f"{summary.active_params:,} a token"),
        ("Forward", f"{number(summary.forward_flops_per_token / 1e9, 4)} GFLOPs a token at {summary.seq_len:,}"),
        ("Layers", f"{model.num_layers}" + (f", {summary.moe_layers} with experts" if model.experts else "")),
        ("Hidden size", f"{model.hidden_size:,}"),
        ("Vocabulary", f"{model.vocab_size:,}" + (", embeddings tied" if model.tied_embeddings else "")),
        ("Attention", heads),
    ]
    if summary.moe_layers < model.num_layers:
        facts.append(("Dense MLP", f"{model.mlp_size:,}" + (", gated" if model.gated_mlp else "")))
    if experts := model.experts:
        shared = f"; shared {experts.shared_mlp_size:,}" if experts.shared_mlp_size else ""
        facts.append(("Experts", f"{experts.count} of size {experts.mlp_size:,}, {experts.top_k} a token{shared}"))
    if model.mtp_layers:
        facts.append(("MTP layers", f"{model.mtp_layers}, with {summary.mtp_params:,} more parameters"))
    print_heading(f"{model.name} ({model.family})")
    print_facts(facts)
