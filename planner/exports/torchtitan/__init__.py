"""A Python recipe for torchtitan 0.4. Only numbers and fixed words enter it, never a name that a user typed."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

from mako.lookup import TemplateLookup
from mako.template import Template

from ....models.base.errors import InputError
from ....models.catalogue import numerics_notes, numerics_of
from ....models.layers.ends import LOSS_CHUNKS
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload, features_of
from ..common import Launch, Setting, Written, fsdp_degrees, micro_batches, torchrun
from .blocks import PACKAGES, family_of, refuse_missing_features, rope_block

FILE_NAME = "meshplan_recipe.py"
SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
REMAT_CONFIGS = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}
# torchtitan activates these for `varlen` attention, and stops if one is missing. Other GPUs use PyTorch's own.
FLASH_ATTENTION = {"hopper": "FlashAttention 3", "blackwell": "FlashAttention 4"}

LEARNING_RATE = Setting("LEARNING_RATE", "3e-4", "AdamW's peak learning rate.")
SETTINGS = (
    Setting("TRAIN_STEPS", "10", "Optimizer steps. The learning rate warms up and decays within them."),
    LEARNING_RATE,
    Setting("DATA_PATH", "", 'A glob of JSONL files with a "text" field, or a torchtitan data set. Empty: mock data.'),
    Setting("TOKENIZER", "", "A folder with a Hugging Face tokenizer. DATA_PATH needs it."),
)


def write(workload: Workload, layout: Layout) -> Written:
    if workload.train.precision == "fp8" and workload.gpu.generation != "blackwell":  # a plan for an older release
        problem = "torchtitan 0.4 has only MXFP8, which needs a Blackwell GPU"
        raise InputError(problem, field="train.precision", fix="Search again in bf16.")
    if layout.schedule not in SCHEDULES:
        raise InputError(f"torchtitan has no {layout.schedule} schedule", field="layout.schedule", fix="Search again.")
    model, numerics = workload.model, numerics_of(workload.model)
    refuse_missing_features(model, numerics)
    assert numerics.rope is not None
    family = family_of(model, numerics.rope)
    replicate, shard = fsdp_degrees(layout)
    notes = list(_notes(workload, layout))
    text = _template().render(
        model=model,
        numerics=numerics,
        rope=rope_block(model, numerics.rope),
        family=family,
        package=PACKAGES[family],
        train=workload.train,
        stack=workload.stack,
        loss_chunks=LOSS_CHUNKS if workload.stack.style.loss == "chunked" else None,
        layout=layout,
        notes=notes,
        learning_rate=LEARNING_RATE.default,
        flex=_uses_flex_attention(workload, layout),
        replicate=replicate,
        shard=shard,
        reshard="default" if layout.zero == 3 else "never",  # the default reshards, except in a pipeline
        schedule=SCHEDULES[layout.schedule],
        chunks=list(pairwise([0, *accumulate(layout.stage_layers)])),
        micro_batches=micro_batches(workload, layout),
        steps=workload.train.total_steps,
        remat=REMAT_CONFIGS[layout.recompute],
        async_tp=features_of(workload, layout).tp_overlap,
    )
    return Written(text, [*notes, *numerics_notes(model)])  # those quote the user's config, so stay out of the code


def launch(workload: Workload, layout: Layout) -> Launch:
    return Launch({}, f"exec {_command(workload, layout)}", SETTINGS)


@cache
def _template() -> Template:
    return TemplateLookup([str(Path(__file__).parent)], strict_undefined=True).get_template("recipe.mako")


def _command(workload: Workload, layout: Layout) -> str:
    return f"{torchrun(workload, layout)} -m torchtitan.train --module {FILE_NAME.removesuffix('.py')} --config recipe"


def _uses_flex_attention(workload: Workload, layout: Layout) -> bool:
    """Context parallelism needs it. So does latent attention on FlashAttention 2, whose values are as wide as keys."""
    attention = workload.model.attention
    uneven = attention.value_dim != attention.head_dim and workload.gpu.generation not in FLASH_ATTENTION
    return layout.cp > 1 or uneven


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    model, stack, router = workload.model, workload.stack, numerics_of(workload.model).router
    yield f"Save as {FILE_NAME} and launch on {layout.num_gpus} GPUs: {_command(workload, layout)}"
    yield "torchtitan 0.4 needs torch 2.15, which installing it does not bring."
    if _uses_flex_attention(workload, layout):
        yield "Attention runs on FlexAttention, which compiles in the first step and may be slower than the plan's."
    elif kernels := FLASH_ATTENTION.get(workload.gpu.generation):
        yield f"On this GPU torchtitan's attention needs {kernels} installed."
    yield "It trains on mock data until you set DATA_PATH and TOKENIZER. Set LEARNING_RATE and TRAIN_STEPS too."
    if router and router.aux_loss_coefficient:
        yield (
            f"Check the load-balancing loss. It has the config's coefficient, {router.aux_loss_coefficient}, but "
            "torchtitan adds it for every layer, where transformers takes the layers' mean."
        )
    if model.experts and stack.routing != "dropless":
        yield f"The plan assumes {stack.routing} routing. torchtitan drops no token, so loads will be uneven."
    if model.mtp_layers and layout.recompute != "none":
        yield "torchtitan does not recompute the multi-token prediction layers, so they hold more than the plan says."
    if workload.train.precision == "fp32":
        yield "torchtitan runs varlen attention and routed experts in bf16, even in an fp32 job."
    if not stack.dp_overlap:
        yield "FSDP2 always overlaps its communication. The plan assumes that it does not."
    if stack.compiled:
        yield "torchtitan 0.4 compiles the loss, RoPE and activation regions, not whole blocks."
