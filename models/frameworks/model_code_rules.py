"""What Hugging Face's model code cannot do, whichever engine trains it. As at transformers 5.27 and peft 0.22."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.arithmetic import N
from ..jobs.job import Lora
from ..layout.axes import RecomputeMode
from ..layout.rule import Rule
from .rules import Candidate, divides_kv_heads, only_one
from .stack import Stack

EAGER_ONLY_FAMILIES = ("mpt", "deepseek_v4", "mimo_v2_flash")  # their code has neither SDPA nor FlexAttention
FAMILIES_WITHOUT_FLEX = ("gpt2", "olmoe", "gemma4")
EXPERT_TARGETS = frozenset(("all", "all-linear", "gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3"))


def attention_implementation(model: Architecture, stack: Stack) -> str:
    """SDPA has no soft caps or sinks, and works through a dense mask. Sinks are priced as fused only when compiled."""
    sinks = any(attention.sinks for attention in model.attentions)
    if not stack.style.fused_attention or model.family in EAGER_ONLY_FAMILIES or (sinks and not stack.compiled):
        return "eager"
    return "flex_attention" if sinks or model.family == "gemma2" or stack.mean_document_len else "sdpa"


def attends_plainly(model: Architecture) -> bool:
    """Whether tokens meet only in softmax attention over their own keys, with no state, indexer or n-gram."""
    mixers = {layer.mixer for layer in model.layer_kinds} - {None}
    picks_keys = any(attention.indexer or attention.compressed for attention in model.attentions)
    return mixers == {"attention"} and not picks_keys and not model.ngram_embedding


def model_code_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    model, stack = candidate.model, candidate.stack
    yield divides_kv_heads(candidate)
    yield only_one(candidate, "etp")
    yield from _context_rules(candidate)
    # An earlier year may mean the model's own code, which had a fused attention. Sinks are priced as unfused anyway.
    sinks = any(attention.sinks for attention in model.attentions)
    if model.family in EAGER_ONLY_FAMILIES and stack.style.fused_attention and stack.current_release:
        needs = f"transformers' {model.family} code has no fused attention, so software.attention must be unfused"
        yield Rule("fused_attention_exists", sinks and not stack.compiled, needs)
    if stack.mean_document_len:
        yield from _document_rules(candidate)
    if stack.offload.activations:
        needs = "transformers offloads only the inputs of recomputed layers: give a share, and recompute: full"
        full = candidate.axes.micro.recompute == RecomputeMode.full
        yield Rule("offloads_checkpoints_only", isinstance(stack.offload.activations, float) and full, needs)
    if stack.lora:
        yield from _lora_rules(candidate, stack.lora)
    yield Rule("no_recompute_modules", not stack.recompute_modules, "model code recomputes only whole layers")
    yield Rule("no_pipeline_micro_batches", not stack.pipeline_micro_batches, "there is no pipeline to flush")
    yield Rule("no_cuda_graphs", stack.cuda_graphs == "none", "the framework captures no CUDA graphs of training")
    yield Rule("no_loss_kernel", "loss_kernel" not in stack.stated, "software.loss_kernel is Megatron's")
    yield Rule("no_fp4", stack.style.precision != "fp4", "the framework cannot train in fp4")


def _context_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """Both engines put their own function in SDPA's place, and drop the mask."""
    model, stack, whole = candidate.model, candidate.stack, candidate.axes.mesh.cp == 1
    windows = any(layer.window and layer.window < candidate.train.seq_len for layer in model.layer_kinds)
    if stack.mean_document_len:
        yield Rule("cp_without_documents", whole, "under cp, packed documents would see each other", ("cp",))
    elif windows or not attends_plainly(model):
        needs = "cp knows only full causal attention: no window, recurrent layer or indexer"
        yield Rule("cp_needs_full_attention", whole, needs, ("cp",))
    elif attention_implementation(model, stack) != "sdpa":
        yield Rule("cp_needs_sdpa", whole, "cp needs fused attention, without sinks or a soft cap", ("cp",))


def _lora_rules(candidate: Candidate[N], lora: Lora) -> Iterator[Rule[N]]:
    style = candidate.stack.style
    if lora.base_dtype == "bf16":
        needs = "a 16-bit base computes in 16 bits, so fp32 training needs lora.base_dtype: fp32"
        yield Rule("lora_base_matches_precision", style.precision != "fp32", needs)
    if "lm_head" in lora.targets:
        yield Rule("fused_loss_without_adapter", not style.fused_loss, "the fused loss would skip the head's adapter")
    if candidate.model.mamba2 and style.fused_scan:
        reaches = lora.base_dtype == "nf4" or {"all", "all-linear", "attention", "out_proj"}.intersection(lora.targets)
        needs = "Mamba-2's fused kernel reads out_proj's weight itself: it takes no adapter and no nf4"
        yield Rule("lora_leaves_mamba_output", not reaches, needs)
    if candidate.model.experts:
        needs = "peft adapts stacked experts only through a copy of their weights: give lora.targets: attention"
        yield Rule("lora_leaves_experts", not EXPERT_TARGETS.intersection(lora.targets), needs)
        yield Rule("nf4_without_experts", lora.base_dtype != "nf4", "bitsandbytes cannot quantize stacked experts")


def _document_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    model = candidate.model
    needs = f"position ids do not keep documents apart in transformers' {model.family} code"
    yield Rule("documents_stay_apart", attends_plainly(model) and model.family != "mpt", needs)
    if model.family in FAMILIES_WITHOUT_FLEX:
        needs = f"only FlexAttention skips other documents, and transformers' {model.family} code has none"
        yield Rule("documents_need_flex_attention", not candidate.stack.style.fused_attention, needs)
