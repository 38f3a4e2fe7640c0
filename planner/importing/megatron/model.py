"""The model that Megatron's arguments build."""

from math import log
from typing import Any

from ....models.architecture.model import Architecture
from ....models.base.errors import InputError
from ....models.base.fields import Reading, validate
from ....models.base.messages import located
from ...exports.megatron.limits import LLAMA3_RAMP, QUICK_GELU_ALPHA
from ...exports.megatron.table import arguments_of
from ..findings import VOCABULARY, Known, Lacking
from ..shapes import job_model, vocabulary_of_shape, vocabulary_of_tokenizer
from .arguments import Arguments, UnsettledError
from .layers import VARIANT_RATIOS, Layer, layers_of, switched

Fields = dict[str, Any]

_NEEDED = ("hidden_size", "num_attention_heads")
_VOCABULARY_MULTIPLE = 128  # times tp: what an estimate pads to by itself
_TOKENIZERS = {"GPT2BPETokenizer": "gpt2", "Llama2Tokenizer": "llama2", "Llama3Tokenizer": "llama3"}


def read_model(args: Arguments) -> None:
    if all(name in args for name in _NEEDED) and ("num_layers" in args or "hybrid_layer_pattern" in args):
        args.tell_later("model", lambda known: _reference(args, known), "num_layers", "hybrid_layer_pattern")


def _reference(args: Arguments, known: Known) -> str | Fields:
    for name in _NEEDED:
        if args[name] < 1:
            raise InputError(f"must be at least 1, got {args[name]}", field=args.source(name))
    fields = _architecture(args)
    with located(within="the model of these flags"):
        model = validate(Architecture, fields | {"vocab_size": 1}, Reading())
        model = validate(Architecture, fields | {"vocab_size": _vocabulary(args, known, model)}, Reading())
    return job_model(model, args.found)


def _vocabulary(args: Arguments, known: Known, model: Architecture) -> int:
    size = known.count(VOCABULARY) if known.get(VOCABULARY) else args.get("vocab_size")
    stated_padding = args.get("padded_vocab_size") or args.get("pad_vocab_size_to")
    size = size or stated_padding or _vocabulary_by_name(args, model)
    tp, multiple = known.count("layout.tp", 1), max(args.get("make_vocab_size_divisible_by") or 0, 1)
    padded = stated_padding or -(-size // (multiple * tp)) * multiple * tp
    return padded if padded - size >= _VOCABULARY_MULTIPLE * tp else size


def _vocabulary_by_name(args: Arguments, model: Architecture) -> int:
    kind = args.text("tokenizer_type") or "GPT2BPETokenizer" * ("merge_file" in args.others)
    of_forks = (str(args.others.get(name, "")) for name in ("patch_tokenizer_type", "tokenizer_name_or_path"))
    named = " ".join((args.text("tokenizer_model"), *of_forks, _TOKENIZERS.get(kind, kind)))
    if not (match := vocabulary_of_tokenizer(named) or vocabulary_of_shape(model)):
        args.found.ask(VOCABULARY, "the vocabulary's size is the tokenizer's, which is not read")
        raise Lacking(VOCABULARY)
    size, owner = match
    args.found.note(f"model: the vocabulary is not stated, and was taken as {owner}'s {size:,} tokens")
    return size


def _fields(args: Arguments, section: str) -> Fields:
    """Those that the table maps one to one."""
    values = {field: args[each.name] for field, each in arguments_of(section).items() if field != "vocab_size"}
    return {field: value for field, value in values.items() if value is not None}


def _architecture(args: Arguments) -> Fields:
    layers, modules = layers_of(args)
    gated, bias = bool(args["swiglu"] or args["quick_geglu"] or args["glu_activation"]), args["add_bias_linear"]
    hidden, positions = args["hidden_size"], _positions(args)
    layer_norm = not args["normalization"].lower().startswith("rms")
    fields: Fields = {
        "name": "megatron",
        "family": "megatron",
        "layers": layers,
        "mlp_size": int(4 * hidden * 2 / 3 / 64) * 64 if args["swiglu"] else 4 * hidden,
        "gated_mlp": gated,
        "activation": _activation(args),
        "mlp_bias": bias and any(not layer.get("moe") for layer in layers),
        "norm": "layer" if layer_norm else "rms",
        "norm_bias": layer_norm,
        "residual_dropout": args["hidden_dropout"] > 0,
        "tied_embeddings": not args["untie_embeddings_and_output_weights"],
        "max_positions": args.get("max_position_embeddings"),
        **_fields(args, "model"),
    }
    if positions == "learned_absolute":
        fields["learned_positions"] = args["max_position_embeddings"] or args["seq_length"] or 0
    if modules:
        fields |= {"mtp_layers": len(modules), "mtp_layer": None if modules[0] == layers[-1] else modules[0]}
    fields |= _attentions(args, layers, rotary=positions in ("rope", "yarn", "mrope"))
    mixers = {layer.get("mixer") for layer in (*layers, *modules)}
    if "gated_delta" in mixers:
        fields["gated_delta"] = _fields(args, "gated_delta")
    if "mamba2" in mixers:
        fields["mamba2"] = {"heads": 2 * hidden // max(args["mamba_head_dim"], 1)} | _fields(args, "mamba2")
    if args["enable_mhc_connections"]:
        fields["hyper_connections"] = _fields(args, "hyper_connections")
    if any(layer.get("moe") for layer in (*layers, *modules)):
        fields["experts"] = _experts(args, fields["mlp_size"])
    return fields | {"numerics": _numerics(args, fields)}


def _positions(args: Arguments) -> str:
    kind = "rope" if args["use_rotary_position_embeddings"] else args["position_embedding_type"].rpartition(".")[2]
    if args["multi_latent_attention"] or kind == "rotary":
        return "rope"
    unlearned = args["use_alibi_position_embeddings"] or not args["add_position_embedding"]
    if kind in ("learned_absolute", "absolute"):
        return "none" if unlearned else "learned_absolute"
    return kind


def _activation(args: Arguments) -> str:
    clamped = args["activation_func_clamp_value"]
    if args["quick_geglu"]:
        return "clamped_silu" if clamped else "silu"
    if args["swiglu"] or args["glu_activation"] == "swiglu":
        return "bounded_silu" if clamped else "silu"
    if args["squared_relu"]:
        return "relu2"
    return "gelu_tanh" if args["bias_gelu_fusion"] and args["add_bias_linear"] else "gelu"


def _attentions(args: Arguments, layers: list[Layer], rotary: bool) -> Fields:
    heads = args["num_attention_heads"]
    # Configs name their groups without the switch.
    grouped = args["group_query_attention"] or (args["num_query_groups"] > 1 and args.origin == "config")
    attention = _fields(args, "attention") | {
        "num_kv_heads": args["num_key_value_heads"] or (args["num_query_groups"] if grouped else heads),
        "head_dim": args["kv_channels"] or args["hidden_size"] // heads,
        "qkv_bias": args["add_bias_linear"] or args["add_qkv_bias"],
        "qk_norm": "head" if args["qk_layernorm"] else "unweighted" if args["qk_l2_norm"] else "none",
        "sinks": args["softmax_type"] == "learnable",
        "rotary": rotary,
        "dropout": args["attention_dropout"] > 0,
    }
    if any("variant" in layer for layer in layers):
        return _compressed(args, attention)
    if not args["multi_latent_attention"]:
        if args["num_query_groups"] > 1 and not grouped:
            args.found.note("model: without --group-query-attention, Megatron ignores --num-query-groups")
        return {"attention": attention}
    attention |= {"num_kv_heads": heads, "head_dim": args["qk_head_dim"] + args["qk_pos_emb_head_dim"]}
    attention |= {"qk_norm": "none", "latent": {"query_rank": None} | _fields(args, "latent")}
    if not args["dsa_indexer_topk"]:
        return {"attention": attention}
    indexer, offset, period = (
        _fields(args, "indexer"),
        args["dsa_indexer_skip_topk_offset"],
        args["dsa_indexer_topk_freq"],
    )
    for number, layer in enumerate(layers, 1):
        layer["variant"] = int(max(number - max(offset, 1), 0) % max(period, 1) != 0)
    borrowing = [attention | {"indexer": indexer | {"borrowed": True}}] * (period > 1)
    return {"attention": attention | {"indexer": indexer}, "attention_variants": borrowing}


def _compressed(args: Arguments, attention: Fields) -> Fields:
    shape = {"query_rank": args["q_lora_rank"], "rope_dim": args["qk_pos_emb_head_dim"]} | _fields(args, "compressed")
    attention |= {"num_kv_heads": 1, "head_dim": args["v_head_dim"], "qk_norm": "none", "sinks": True}
    plain, indexed, dense = (attention | {"compressed": shape | {"ratio": ratio}} for ratio in VARIANT_RATIOS)
    indexed |= {"indexer": _fields(args, "indexer")} if args["dsa_indexer_topk"] else {}
    return {"attention": plain, "attention_variants": [indexed, dense]}


def _experts(args: Arguments, mlp_size: int) -> Fields:
    experts = {"mlp_size": mlp_size, **dict.fromkeys(("bias", "router_bias"), args["add_bias_linear"])}
    experts |= _fields(args, "experts")
    if args["deepspeed"]:
        experts["top_k"] = args["topk"] or 1
    if "groups" not in experts or "top_groups" not in experts:
        experts |= {"groups": 1, "top_groups": 1}
    return experts


def _numerics(args: Arguments, fields: Fields) -> Fields | None:
    """They cost nothing, so a model is still read where one of them is set outside the script."""
    try:
        numerics = _fields(args, "numerics") | {"embedding_dropout": args["hidden_dropout"]}
        if fields["activation"] == "clamped_silu":
            numerics["swiglu_alpha"] = QUICK_GELU_ALPHA
        elif fields["activation"] != "bounded_silu":
            numerics.pop("swiglu_limit", None)
        if hashed := args["moe_num_hash_layers"]:
            numerics["family_keys"] = [("num_hash_layers", hashed)]
        if "experts" in fields:
            numerics["router"] = _router(args)
        return numerics | (_ropes(args, fields) if fields["attention"]["rotary"] else {})
    except UnsettledError:
        return None


def _router(args: Arguments) -> Fields:
    router, balancing = _fields(args, "router"), args["moe_router_load_balancing_type"]
    return router | {
        "normalize_top_k": args["moe_router_topk"] > 1
        and not (router["score"] == "softmax" and args["moe_router_pre_softmax"]),
        "fp32_logits": args["moe_router_dtype"] is not None,
        "aux_loss_per_sequence": "seq_aux_loss" in balancing,
    }


def _ropes(args: Arguments, fields: Fields) -> Fields:
    latent = args["multi_latent_attention"]
    rope = {"base": args["rotary_base"], "fraction": args["rotary_percent"]}
    rope |= {"interleaved": latent or args["rotary_interleaved"], "scaling": _scaling(args, latent)}
    ropes: Fields = {"rope": rope}
    if "compressed" in fields["attention"]:
        ropes = {"rope": rope | {"scaling": None}, "compressed_rope": rope | {"base": args["csa_compress_rotary_base"]}}
    if args["no_rope_freq"]:
        skipped = switched(args, "no_rope_freq", len(fields["layers"]), "last")
        ropes["layers_without_rope"] = [at for at, skips in enumerate(skipped) if skips]
    return ropes


def _scaling(args: Arguments, latent: bool) -> Fields | None:
    if args["use_rope_scaling"]:
        ramp = dict(zip(("low_freq_factor", "high_freq_factor", "original_max_positions"), LLAMA3_RAMP, strict=True))
        return {"kind": "llama3", "factor": args["rope_scaling_factor"]} | ramp
    if factor := args["rotary_seq_len_interpolation_factor"]:
        return {"kind": "linear", "factor": factor}
    is_yarn = args["rope_type"] != "rope" if latent else args["position_embedding_type"] == "yarn"
    if not is_yarn or args["rotary_scaling_factor"] == 1:
        return None
    mscale, all_dim, slope = args["mscale"], args["mscale_all_dim"], 0.1 * log(max(args["rotary_scaling_factor"], 1))
    is_derived = (mscale and all_dim) or (mscale, all_dim) == (1, 0)  # as transformers would derive it
    return {
        "kind": "yarn",
        "factor": args["rotary_scaling_factor"],
        "original_max_positions": args["yarn_original_max_position_embeddings"]
        or args["original_max_position_embeddings"],
        "beta_fast": args["yarn_beta_fast"] or 32.0,
        "beta_slow": args["yarn_beta_slow"] or 1.0,
        "truncate": args["yarn_correction_range_round_to_int"],
        "mscale": mscale,
        "mscale_all_dim": all_dim,
        "attention_factor": None if is_derived else (1 + mscale * slope) / (1 + abs(all_dim) * slope),
    }
