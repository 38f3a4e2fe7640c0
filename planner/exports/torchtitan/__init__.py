"""A Python recipe for torchtitan 0.4. Only numbers and fixed words enter it, never a name that a user typed."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

from mako.lookup import TemplateLookup
from mako.template import Template

from ....models.architecture.numerics import Rope
from ....models.base.errors import InputError
from ....models.catalogue import numerics_notes, numerics_of
from ....models.frameworks.torchtitan_settings import BLOCK_WIDTHS
from ....models.layers.ends import LOSS_CHUNKS
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload, features_of
from ..common import Launch, Setting, Written, fsdp_degrees, micro_batches, refuse_model, torchrun
from .blocks import PACKAGES, family_of, rope_block, trains_router_bias
from .missing import refuse_missing_features
from .settings import assumptions, dispatch_of, dtypes_of, lora_modules, most_documents, settings_notes
from .words import QUANTIZERS, REMAT_CONFIGS, SCHEDULES, Parallelism, Training

FILE_NAME = "meshplan_recipe.py"
# torchtitan activates these for `varlen` attention, and stops if one is missing. Other GPUs use PyTorch's own.
FLASH_ATTENTION = {"hopper": "FlashAttention 3", "blackwell": "FlashAttention 4"}

LEARNING_RATE = Setting("LEARNING_RATE", "3e-4", "The peak learning rate.")
SETTINGS = (
    Setting("TRAIN_STEPS", "10", "Optimizer steps. The learning rate warms up and decays within them."),
    LEARNING_RATE,
    Setting("DATA_PATH", "", 'A glob of JSONL files with a "text" field, or a torchtitan data set. Empty: mock data.'),
    Setting("TOKENIZER", "", "A folder with a Hugging Face tokenizer. DATA_PATH needs it."),
)


def write(workload: Workload, layout: Layout) -> Written:
    stack, precision = workload.stack, workload.train.precision
    if stack.style.quantized and workload.gpu.generation != "blackwell":  # a plan for an older release
        problem = f"torchtitan 0.4 has only {QUANTIZERS[precision]}, which needs a Blackwell GPU"
        raise InputError(problem, field="train.precision", fix="Search again in bf16.")
    if layout.schedule not in SCHEDULES:
        raise InputError(f"torchtitan has no {layout.schedule} schedule", field="layout.schedule", fix="Search again.")
    model, numerics = workload.model, numerics_of(workload.model)
    notes = []
    try:
        refuse_missing_features(model, numerics)
    except InputError as refusal:
        notes.append(refuse_model(model, refusal))
    notes += [*_notes(workload, layout), *settings_notes(workload, layout)]
    rope = numerics.rope or Rope()
    family = family_of(model, rope)
    replicate, shard = fsdp_degrees(layout)
    step_micro_batches = micro_batches(workload, layout)
    text = _template().render(
        Parallelism=Parallelism,
        Training=Training,
        assumed=assumptions(workload),
        model=model,
        numerics=numerics,
        rope=rope_block(model, rope),
        compressed_rope=rope_block(model, numerics.compressed_rope or rope),
        family=family,
        package=PACKAGES[family],
        train=workload.train,
        router_bias=trains_router_bias(model),
        stack=stack,
        dtypes=dtypes_of(workload),
        dispatch=dispatch_of(workload, layout),
        quantizer=QUANTIZERS.get(precision),
        block=BLOCK_WIDTHS.get(precision),
        lora_modules=lora_modules(workload),
        most_documents=most_documents(workload, layout),
        ulysses=stack.cp_kind == "all_to_all",
        loss_chunks=LOSS_CHUNKS if stack.style.loss == "chunked" else None,
        layout=layout,
        notes=notes,
        learning_rate=LEARNING_RATE.default,
        flex=_uses_flex_attention(workload, layout),
        replicate=replicate,
        shard=shard,
        reshard="default" if layout.zero == 3 else "never",  # the default reshards, except in a pipeline
        schedule=SCHEDULES[layout.schedule],
        chunks=list(pairwise([0, *accumulate(layout.stage_layers)])),
        micro_batches=min(step_micro_batches, stack.pipeline_micro_batches or step_micro_batches),
        steps=workload.train.total_steps,
        remat=REMAT_CONFIGS[layout.recompute],
        async_tp=features_of(workload, layout).tp_overlap,
        graphs=features_of(workload, layout).cuda_graphs == "full",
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
    """All-gather cp needs it. So does latent attention on FlashAttention 2, whose values are as wide as keys."""
    attention = workload.model.attention
    uneven = attention.value_dim != attention.head_dim and workload.gpu.generation not in FLASH_ATTENTION
    return (layout.cp > 1 and workload.stack.cp_kind != "all_to_all") or uneven


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    model, stack, router = workload.model, workload.stack, numerics_of(workload.model).router
    yield f"Save as {FILE_NAME} and launch on {layout.num_gpus} GPUs: {_command(workload, layout)}"
    yield "torchtitan 0.4 needs torch 2.15, which installing it does not bring."
    if model.attention.compressed:
        yield "Attention runs on attn-gym's kernels. The indexer learns from torchtitan's own loss, of weight 0.01."
    elif _uses_flex_attention(workload, layout):
        yield "Attention runs on FlexAttention, which compiles in the first step and may be slower than the plan's."
    elif kernels := FLASH_ATTENTION.get(workload.gpu.generation):
        yield f"On this GPU torchtitan's attention needs {kernels} installed."
    yield "It trains on mock data until you set DATA_PATH and TOKENIZER. Set LEARNING_RATE and TRAIN_STEPS too."
    if router and router.aux_loss_coefficient:
        yield (
            f"Check the load-balancing loss. It has the config's coefficient, {router.aux_loss_coefficient}, but "
            "torchtitan adds it for every layer, where transformers takes the layers' mean."
        )
    if model.experts and model.experts.router_bias and not trains_router_bias(model):
        yield "The routers' balancing bias is a buffer in torchtitan, which leaves it out of its parameter count."
    if model.gated_delta:
        yield "Gated DeltaNet runs on the kernels of attn-gym[linear], which torchtitan installs."
    if model.gated_delta and layout.cp > 1:
        yield "Under cp, torchtitan passes Gated DeltaNet's state between ranks. The plan prices an exchange of heads."
    if workload.train.precision == "fp32":
        yield "torchtitan runs varlen attention and routed experts in bf16, even in an fp32 job."
    if not stack.dp_overlap:
        yield "FSDP2 always overlaps its communication. The plan assumes that it does not."
    if stack.compiled:
        yield "torchtitan 0.4 compiles the loss, RoPE and activation regions, not whole blocks."
