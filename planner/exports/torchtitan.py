"""A Python recipe for torchtitan 0.4. Only numbers and fixed words enter it, never a name that a user typed."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import accumulate, pairwise

from mako.template import Template

from ...models.errors import InputError
from ...models.layout import Layout
from ...models.workload import Workload
from .common import (
    Written,
    environment_note,
    fsdp_degrees,
    micro_batches,
    missing_features_note,
    torchrun,
    unusual_features,
)

FILE_NAME = "meshplan_recipe.py"
SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
REMAT_CONFIGS = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}


def write(workload: Workload, layout: Layout) -> Written:
    if workload.train.precision == "fp8" and workload.gpu.generation != "blackwell":  # a plan for an older release
        problem = "torchtitan 0.4 has only MXFP8, which needs a Blackwell GPU"
        raise InputError(problem, field="train.precision", fix="Search again in bf16.")
    model = workload.model
    replicate, shard = fsdp_degrees(layout)
    notes = list(_notes(workload, layout))
    text = _template().render(
        model=model,
        train=workload.train,
        software=workload.software,
        fused_loss=workload.style.loss != "plain",
        layout=layout,
        notes=notes,
        family="DeepSeekV3" if model.attention.latent else "GptOss" if model.attention.sinks else "Qwen3",
        replicate=replicate,
        shard=shard,
        reshard="default" if layout.zero == 3 else "never",  # the default reshards, except in a pipeline
        schedule=SCHEDULES[layout.schedule],
        chunks=list(pairwise([0, *accumulate(layout.stage_layers)])),
        micro_batches=micro_batches(workload, layout),
        steps=workload.train.total_steps,
        remat=REMAT_CONFIGS[layout.recompute],
        async_tp=bool(workload.software.tp_overlap and layout.sequence_parallel),
    )
    return Written(text, notes)


@cache
def _template() -> Template:
    source = files(__package__).joinpath("torchtitan_recipe.mako").read_text(encoding="utf-8")
    return Template(source, strict_undefined=True)


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    model, software = workload.model, workload.software
    attention, experts = model.attention, model.experts
    module = FILE_NAME.removesuffix(".py")
    yield (
        f"Save as {FILE_NAME} and launch on {layout.num_gpus} GPUs: "
        f"{torchrun(workload, layout)} -m torchtitan.train --module {module} --config recipe"
    )
    yield from environment_note(workload)
    yield "Set the tokenizer, data set, learning rate, and RoPE and norm constants at the top of the recipe."
    if experts:
        yield "Check the router's score function and load-balancing loss."
        if software.routing != "dropless":
            yield f"The plan assumes {software.routing} routing. torchtitan drops no token, so loads will be uneven."
    if not software.dp_overlap:
        yield "FSDP2 always overlaps its communication. The plan assumes that it does not."
    if software.compiled:
        yield "torchtitan 0.4 compiles the loss, RoPE and activation regions, not whole blocks."
    exact_activation = "clamped_silu" if attention.sinks and experts else "silu"
    features = unusual_features(model) | {
        "LayerNorm (RMSNorm stands in)": model.norm == "layer",
        f"the {model.activation} MLP (SwiGLU stands in)": not model.gated_mlp or model.activation != exact_activation,
        "learned positions (RoPE stands in)": bool(model.learned_positions),
        "dropout": model.residual_dropout or attention.dropout,
        "MLP biases": (model.mlp_bias or bool(experts and experts.bias)) and not attention.sinks,
        "a query and key norm without weights": attention.qk_norm == "unweighted",
        "the shared expert's gate": bool(experts and experts.shared_gate),
        "multi-token prediction": bool(model.mtp_layers) and not attention.latent,
    }
    yield from missing_features_note("torchtitan", features, "Replace model_config() with your own.")
