"""The batch and the layout that Megatron's arguments give."""

import re

from ....models.base.limits import MAX_TOTAL_TOKENS
from ....models.base.messages import located
from ....models.layout.seating import REPLICAS_OUTERMOST
from ...exports.megatron.table import BY_KEY, FSDP_STRATEGIES
from ..findings import ACCUMULATION, REFUSAL, Basis, Known
from .arguments import Arguments
from .layers import pattern_chunks
from .patterns import layers_of_layout

_AS_THEY_ARE = ("train.seq_len", "train.global_batch_size", "layout.micro_batch_size", "layout.tp", "layout.pp")
_STAGES = {"no_shard": 0, "optim": 1} | {word: stage for stage, word in FSDP_STRATEGIES.items()}
_SPLITS = (
    *("pipeline_model_parallel_layout", "hybrid_layer_pattern", "decoder_first_pipeline_num_layers"),
    *("decoder_last_pipeline_num_layers", "account_for_embedding_in_pipeline_split"),
    "account_for_loss_in_pipeline_split",
)
_ORDER = BY_KEY["layout.rank_order"].name
_VIRTUAL = ("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage")


def as_it_is(args: Arguments, key: str) -> None:
    name = BY_KEY[key].name
    args.tell(key, lambda: args[name], name)


def read_plan(args: Arguments, deepspeed_config: str) -> None:
    for key in _AS_THEY_ARE:
        as_it_is(args, key)
    if "global_batch_size" not in args and "micro_batch_size" in args and args.origin != "config":
        args.found.default(ACCUMULATION, 1, args.source("global_batch_size"))
    args.tell_later("train.total_tokens", lambda known: _tokens(args, known), "train_iters")
    names = ("context_parallel_size", "ds_sequence_parallel_size")
    args.tell("layout.cp", lambda: args[names[0]] * args[names[1]], *names)
    args.tell_later("layout.sequence_parallel", lambda known: _splits_sequence(args, known), "sequence_parallel")
    args.tell_later("layout.ep", lambda known: _expert_parallel(args, known), "expert_model_parallel_size")
    args.tell_later("layout.etp", lambda known: _expert_tensor_parallel(args, known), "expert_tensor_parallel_size")
    args.tell_later("layout.vpp", lambda known: _chunks_a_stage(args, known), *_VIRTUAL, *_SPLITS[:2])
    args.found.later("layout.schedule", _schedule, args.source(_VIRTUAL[0]), Basis.DEFAULT)
    args.tell_later("layout.stage_layers", lambda known: _stage_layers(args, known), *_SPLITS)
    args.tell_later(REFUSAL, lambda known: _refusal(args, known), *_SPLITS)
    args.tell_later("layout.rank_order", lambda known: _rank_order(args, known), _ORDER)
    sharding = ("use_distributed_optimizer", "use_megatron_fsdp", "use_torch_fsdp2", "zero_stage", "deepspeed_config")
    args.tell("layout.zero", lambda: _zero(args, deepspeed_config), *sharding)
    if args.get("num_distributed_optimizer_instances") != 1:
        args.tell_later(
            "layout.shard_size", lambda known: _shard_size(args, known), "num_distributed_optimizer_instances"
        )


def has_experts(args: Arguments, known: Known) -> bool:
    if "hidden_size" in args and args.get("num_layers"):
        return "num_experts" in args and args.get("num_experts") not in (0, 1)
    return args.get("expert_model_parallel_size") != 1 or bool(known.get("model") and known.model().experts)


def _tokens(args: Arguments, known: Known) -> int | None:
    if not (known.get("train.global_batch_size") and known.get("train.seq_len")):
        return None
    sequences = args.get("train_samples") or (args.get("train_iters") or 0) * known.count("train.global_batch_size")
    tokens = args.get("train_tokens") or sequences * known.count("train.seq_len")
    return tokens if 0 < tokens <= MAX_TOTAL_TOKENS else None


def _expert_parallel(args: Arguments, known: Known) -> int:
    return args["expert_model_parallel_size"] if has_experts(args, known) or args.origin == "config" else 1


def _expert_tensor_parallel(args: Arguments, known: Known) -> int | None:
    if not has_experts(args, known):
        return None
    if args["deepspeed"] and "enable_expert_tensor_parallelism" not in args.others:
        return 1
    tp = known.count("layout.tp", 1)
    return tp * known.count("layout.ep") if args["moe_extended_tp"] else args["expert_tensor_parallel_size"] or tp


def _listed_chunks(args: Arguments) -> list[int] | None:
    if layout := args["pipeline_model_parallel_layout"]:
        with located(within=args.source("pipeline_model_parallel_layout")):
            return layers_of_layout(layout)
    return list(map(len, pattern_chunks(args))) if "|" in (args["hybrid_layer_pattern"] or "") else None


def _ends(args: Arguments) -> tuple[int, int]:
    return int(args["account_for_embedding_in_pipeline_split"]), int(args["account_for_loss_in_pipeline_split"])


def _chunks_a_stage(args: Arguments, known: Known) -> int:
    if (pp := known.count("layout.pp", 1)) == 1:
        return 1
    if chunks := _listed_chunks(args):
        return max(len(chunks) // args["pipeline_model_parallel_size"], 1)
    if (size := args["num_layers_per_virtual_pipeline_stage"]) and size > 0 and not args[_VIRTUAL[0]]:
        return max((known.model().num_layers + sum(_ends(args))) // pp // size, 1)
    return args[_VIRTUAL[0]] or 1


def _splits_sequence(args: Arguments, known: Known) -> bool:
    return known.count("layout.tp", 1) > 1 and args["sequence_parallel"]


def _rank_order(args: Arguments, known: Known) -> str | None:
    return REPLICAS_OUTERMOST if known.count("layout.pp", 1) > 1 and args[_ORDER] else None


def _schedule(known: Known) -> str:
    return "interleaved" if known.count("layout.vpp", 1) > 1 else "1f1b"


def _stage_layers(args: Arguments, known: Known) -> list[int] | None:
    """Megatron's split, which is even unless a flag says otherwise. Ours would be balanced by cost."""
    pp, vpp = known.count("layout.pp", 1), known.count("layout.vpp", 1)
    if pp == 1 or not known.get("model"):
        return None
    layers = known.model().num_layers
    if pp * vpp > layers + 2:
        return None
    chunks = _listed_chunks(args) or _split(args, layers, pp, vpp)
    if len(chunks) == pp * vpp and sum(chunks) == layers and min(chunks) >= 0:
        return chunks
    return None


def _refusal(args: Arguments, known: Known) -> str | None:
    chunks = known.count("layout.pp", 1) * known.count("layout.vpp", 1)
    if chunks == 1 or not known.get("model") or known.setting("layout.stage_layers"):
        return None
    if args["deepspeed"]:
        args.found.note("layout: DeepSpeed splits the layers itself, and a balanced split was taken")
        return None
    refusal = f"these flags do not split {known.model().num_layers} layers over {chunks} chunks, as Megatron needs"
    args.found.note(f"layout: {refusal}. A balanced split was taken, which --pipeline-model-parallel-layout can give")
    return refusal


def _split(args: Arguments, layers: int, pp: int, vpp: int) -> list[int]:
    first, last = args["decoder_first_pipeline_num_layers"], args["decoder_last_pipeline_num_layers"]
    (embedding, loss), ends = _ends(args), [count for count in (first, last) if count is not None]
    middle = (layers + embedding + loss - sum(ends)) // max(pp - len(ends), 1)
    stages = [middle if first is None else first, *[middle] * (pp - 2), middle if last is None else last]
    chunks = [count // vpp for count in stages] * vpp
    chunks[0] -= embedding
    chunks[-1] -= loss
    return chunks


def _zero(args: Arguments, deepspeed_config: str) -> int:
    if args["use_megatron_fsdp"]:
        return _STAGES.get(args["data_parallel_sharding_strategy"], 3)
    if args["use_torch_fsdp2"]:
        return 3 if args["torch_fsdp2_reshard_after_forward"] else 2
    if args["deepspeed"]:  # its config decides, and the flag only tells the model
        if stage := re.search(r'"stage"\s*+:\s*+([0-3])', deepspeed_config):
            return int(stage[1])
        return args["zero_stage"] if "zero_stage" in args else int(not deepspeed_config)
    by_layer = args["use_layer_wise_distributed_optimizer"] or args["optimizer"] == "dist_muon"
    return int(args["use_distributed_optimizer"] or by_layer)


def _shard_size(args: Arguments, known: Known) -> int:
    return max(
        known.data_parallel() * known.count("layout.cp", 1) // max(args["num_distributed_optimizer_instances"], 1), 1
    )
