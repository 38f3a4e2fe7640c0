"""DeepSpeed's ZeRO engine, around Hugging Face model code."""

from collections.abc import Iterator

from ..base.arithmetic import N
from ..base.values import FrameworkName
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .rules import Candidate, divides_kv_heads, only_one
from .stack import Stack
from .transformers import Transformers, fused_attention_exists
from .zero import Zero

COALESCED_YEAR = 2022
# AutoTP follows the model code's own plan. Others have none, or a projection or embedding that it cannot split.
AUTOTP_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3", "nemotron", "gpt_neox")
AUTOEP_PRESETS = {
    "mixtral": "mixtral",
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), "qwen3_moe"),
    "deepseek_v2": "deepseek_v2",
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe"), "deepseek_v3"),
}


class DeepSpeed(Zero, Transformers):
    name: FrameworkName = "deepspeed"
    zero_stages = (0, 1, 2, 3)
    default_zero = 2
    pads_shards = "nothing"
    keeps_vocabulary_gathered = False
    optimizer_traffic_bytes = 52  # gradients are copied to fp32 first, and weights back to 16 bits afterwards
    unfused_loss = "plain"  # under tp the export splits the embedding, the head and the loss by vocabulary

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        # Inferred, not read in its source: the first ZeRO-3 runs moved their weights at the rate of one NIC.
        return super().stack(job, gpu)._replace(shares_nics=job.software.year >= COALESCED_YEAR)

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        math, model, mesh, sharding = candidate.math, candidate.model, candidate.axes.mesh, candidate.axes.sharding
        yield divides_kv_heads(candidate)
        yield fused_attention_exists(candidate)
        yield only_one(candidate, "cp")
        yield only_one(candidate, "etp")
        yield Rule("no_fp8", candidate.train.precision != "fp8", "the framework trains in bf16, fp16 or fp32")
        whole_group = sharding.shard_size == mesh.dp * mesh.cp
        yield Rule("no_hybrid_sharding", whole_group, "ZeRO shards over all of dp", ("shard_size",))
        yield Rule("ep_within_dp", math.divides(mesh.ep, mesh.dp), "ep must divide dp", ("ep", "dp"))
        yield Rule(
            "tp_without_zero_3",
            math.any_of(mesh.tp == 1, sharding.zero <= 2),
            "tensor parallelism takes ZeRO stages 0 to 2",
            ("tp", "zero"),
        )
        if model.experts:
            yield only_one(candidate, "tp")
            if model.family not in AUTOEP_PRESETS:
                needs = f"AutoEP has no preset for the experts of {model.family}, so ep must be 1"
                yield Rule("autoep_knows_family", mesh.ep == 1, needs, ("ep",))
        elif model.family not in AUTOTP_FAMILIES:
            needs = f"AutoTP cannot split all the weights of {model.family}, so tp must be 1"
            yield Rule("autotp_knows_family", mesh.tp == 1, needs, ("tp",))
        if model.logit_softcap and candidate.stack.style.loss == "fused":
            needs = "AutoTP's fused loss cannot soft-cap the logits, so tp must be 1"
            yield Rule("tp_fused_loss_without_softcap", mesh.tp == 1, needs, ("tp",))
        if candidate.pipeline.pp > 1:
            needs = "its pipeline takes only a model rewritten as a PipelineModule, so pp must be 1"
            yield Rule("no_pipeline", False, needs)
            yield Rule("pipeline_needs_zero_1", sharding.zero <= 1, "a pipeline takes ZeRO stage 0 or 1", ("zero",))
