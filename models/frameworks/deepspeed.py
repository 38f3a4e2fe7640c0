"""DeepSpeed's ZeRO engine, around Hugging Face model code."""

from collections.abc import Iterator

from ..base.arithmetic import N
from ..base.values import FrameworkName
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .menu import AS_IS, FUSED_LOSS_YEAR, OFFLOAD_YEAR, Menu, Option, either_loss, offloads, splits_experts
from .model_code_rules import model_code_rules
from .rules import Candidate, only_one
from .stack import Stack
from .transformers import Transformers
from .zero import Zero

# AutoTP follows the model code's own plan. Others have none, or a projection or embedding that it cannot split.
AUTOTP_FAMILIES: tuple[str, ...] = ("llama", "mistral", "qwen2", "qwen3", "gemma3", "nemotron", "gpt_neox")
AUTOTP_FAMILIES += ("smollm3", "granite", "seed_oss", "ministral3")
FAMILIES_WITHOUT_KV_HEADS_KEY = ("gpt2", "gpt_neox")  # Ulysses reads num_key_value_heads from the config
AUTOEP_PRESETS = {
    "mixtral": "mixtral",
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), "qwen3_moe"),
    "deepseek_v2": "deepseek_v2",
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe"), "deepseek_v3"),
    **dict.fromkeys(("glm4_moe_lite", "mistral4", "deepseek_v32", "glm_moe_dsa"), "deepseek_v3"),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), "qwen3_5_moe"),
}


class DeepSpeed(Zero, Transformers):
    name: FrameworkName = "deepspeed"
    zero_stages = (0, 1, 2, 3)
    default_zero = 2
    pads_shards = "nothing"
    keeps_vocabulary_gathered = False
    unfused_loss = "plain"  # under tp the export splits the embedding, the head and the loss by vocabulary
    default_cp_kind = "all_to_all"  # Ulysses

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        return super().preset(job, gpu)._replace(casts_adapter_inputs=False)

    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        year = job.software.year
        rivals = [either_loss()] * (year >= FUSED_LOSS_YEAR)
        if job.model.experts and stack.current_release:
            rivals.append([AS_IS, Option({"dispatcher": "deepep"}, splits_experts)])
        ladders = [
            [AS_IS, Option({"dp_overlap": False})],  # which frees the second bucket
            *[offloads({"activations": 1.0})] * (year >= OFFLOAD_YEAR),
            offloads({"optimizer": 1.0}, {"optimizer": 1.0, "weights": 1.0}),
        ]
        return Menu((), tuple(rivals), tuple(ladders))

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        math, model, mesh, sharding = candidate.math, candidate.model, candidate.axes.mesh, candidate.axes.sharding
        yield from model_code_rules(candidate)
        yield from _ulysses_rules(candidate)
        yield from _optimizer_rules(candidate)
        yield from _saving_rules(candidate)
        yield Rule("no_fp8", candidate.train.precision != "fp8", "the framework trains in bf16, fp16 or fp32")
        whole_group = sharding.shard_size == mesh.dp * mesh.cp
        yield Rule("no_hybrid_sharding", whole_group, "ZeRO shards over all of dp", ("shard_size",))
        yield Rule("ep_within_dp", math.divides(mesh.ep, mesh.dp), "ep must divide dp", ("ep", "dp"))
        dispatcher, precision = candidate.stack.dispatcher, candidate.train.precision
        exists = dispatcher == "alltoall" or (dispatcher, precision) == ("deepep", "bf16")
        yield Rule("dispatcher_exists", exists, "AutoEP's dispatchers are alltoall and, in bf16, deepep")
        if model.experts:
            yield only_one(candidate, "tp")
            if model.family not in AUTOEP_PRESETS:
                needs = f"AutoEP has no preset for the experts of {model.family}, so ep must be 1"
                yield Rule("autoep_knows_family", mesh.ep == 1, needs, ("ep",))
        elif model.family not in AUTOTP_FAMILIES:
            needs = f"AutoTP cannot split all the weights of {model.family}, so tp must be 1"
            yield Rule("autotp_knows_family", mesh.tp == 1, needs, ("tp",))
        if candidate.stack.style.fused_loss:
            holds = math.any_of(mesh.tp == 1, sharding.zero <= 2)
            yield Rule("tp_fused_loss_without_zero_3", holds, "AutoTP's fused loss takes stages 0 to 2", ("tp", "zero"))
        if model.logit_softcap and candidate.stack.style.fused_loss:
            needs = "AutoTP's fused loss cannot soft-cap the logits, so tp must be 1"
            yield Rule("tp_fused_loss_without_softcap", mesh.tp == 1, needs, ("tp",))
        if candidate.pipeline.pp > 1:
            needs = "its pipeline takes only a model rewritten as a PipelineModule, so pp must be 1"
            yield Rule("no_pipeline", False, needs)
            yield Rule("pipeline_needs_zero_1", sharding.zero <= 1, "a pipeline takes ZeRO stage 0 or 1", ("zero",))


def _ulysses_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, model, mesh, seq_len = candidate.math, candidate.model, candidate.axes.mesh, candidate.train.seq_len
    heads, kv_heads, whole = model.attention.num_heads, model.attention.num_kv_heads, mesh.cp == 1
    if candidate.stack.cp_kind != "all_to_all":
        yield Rule("cp_kind_exists", whole, "DeepSpeed's cp is Ulysses, so cp_kind must be all_to_all", ("cp",))
    if model.family in FAMILIES_WITHOUT_KV_HEADS_KEY or model.attention.latent or len(model.attentions) > 1:
        yield Rule("ulysses_knows_family", whole, f"Ulysses cannot read the heads of {model.family}", ("cp",))
    groups = math.any_of(math.divides(mesh.cp, kv_heads), math.divides(kv_heads, mesh.cp))
    needs = f"cp must divide the {heads} heads, and be a divisor or a multiple of the {kv_heads} KV heads"
    yield Rule("cp_divides_heads", math.all_of(math.divides(mesh.cp, heads), groups), needs, ("cp",))
    needs = f"cp must divide the {seq_len} tokens of a sequence"
    yield Rule("cp_splits_sequence", math.divides(mesh.cp, seq_len), needs, ("cp",))
    holds = math.any_of(whole, math.all_of(mesh.tp == 1, mesh.ep == 1))
    yield Rule("ulysses_alone", holds, "Ulysses' groups leave no room for tp or ep", ("cp", "tp", "ep"))


def _optimizer_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, optimizer, precision = candidate.stack, candidate.stack.optimizer, candidate.train.precision
    sharded, mesh = candidate.axes.sharding.zero >= 1, candidate.axes.mesh
    if optimizer.gradient_dtype == "bf16":
        yield Rule("gradients_match_precision", precision == "bf16", "bf16 gradients need train.precision: bf16")
    elif optimizer.gradient_dtype == "fp32" and precision != "fp32":
        yield Rule("fp32_gradients_need_zero", sharded, "stage 0 keeps gradients in the weights' dtype", ("zero",))
    if optimizer.master_weights:
        yield Rule(
            "bf16_state_without_master", optimizer.state_dtype != "bf16", "bf16 state needs master_weights: false"
        )
    else:
        yield Rule("no_master_needs_zero", sharded, "stage 0 always keeps an fp32 copy", ("zero",))
        state_fits = optimizer.state_dtype == "bf16" or (
            optimizer.state_dtype == "fp32" and stack.offload.optimizer == 1
        )
        holds = precision == "bf16" and optimizer.gradient_dtype != "fp32" and state_fits
        needs = "without an fp32 copy, the precision, the gradients and any state on the GPU must be bf16"
        yield Rule("no_master_needs_bf16", holds, needs)
    if optimizer.name == "muon":
        yield Rule("muon_state_exists", optimizer.state_dtype == "fp32", "DeepSpeed's Muon is exported with fp32 state")
    if optimizer.state_dtype == "int8":
        needs = "DeepSpeed groups experts only for an optimizer of its own, and none has 8-bit state"
        yield Rule("int8_state_without_ep", mesh.ep == 1, needs, ("ep",))


def _saving_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, offload = candidate.math, candidate.stack, candidate.stack.offload
    zero, mesh = candidate.axes.sharding.zero, candidate.axes.mesh
    if offload.optimizer:
        needs = "the optimizer is offloaded from stage 1 on, and a part of it only at stage 3"
        yield Rule("optimizer_offload_needs_zero", zero >= (1 if offload.optimizer == 1 else 3), needs, ("zero",))
        yield Rule("offload_needs_cpu_adam", stack.optimizer.state_dtype != "int8", "CPU Adam has no 8-bit state")
    if offload.weights:
        yield Rule("weight_offload_needs_zero_3", zero == 3, "weights are offloaded only at stage 3", ("zero",))
        yield Rule("offloads_all_weights", offload.weights == 1, "offload_param takes all of the weights, or none")
    if stack.lora:
        holds = math.all_of(mesh.tp == 1, mesh.ep == 1)
        yield Rule("lora_without_tp_or_ep", holds, "AutoTP and AutoEP do not know the adapters", ("tp", "ep"))
        if stack.lora.base_dtype == "fp32":
            needs = "DeepSpeed casts the whole model, so an fp32 base needs train.precision: fp32"
            yield Rule("lora_base_matches_precision", stack.style.precision == "fp32", needs)
