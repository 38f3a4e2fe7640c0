"""DeepSeek's sparse and compressed attention. Each family follows its config class and model code in transformers."""

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope
from ...base.errors import InputError
from ...base.messages import located
from ...base.scalars import parse_choice
from . import numerics, numerics_writer
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, moe, sized
from .numerics_parts import AUX_LOSS, BIASED_ROUTER, DECODER, INTERLEAVED_ROPE, carried, only, scales, usual
from .parts import (
    Traits,
    by_layer,
    decoder,
    experts,
    latent_attention,
    layer_stack,
    moe_by_layer,
    mtp_layers,
    with_variants,
)
from .recent_sparse import DEEPSEEK_WRITERS, latent
from .rope import section_rope
from .sparse import with_shared_experts

_INDEXED = dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "full_attention"), True)
_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_RATES = {_SPARSE: 4, _HEAVY: 128}
_V4_ROTATED_FRACTION = 64 / 512


def _indexer(config: Config) -> Traits:
    return {
        "heads": config.count("index_n_heads"),
        "head_dim": config.count("index_head_dim"),
        "top_k": config.count("index_topk"),
    }


def _write_indexer(model: Architecture) -> Keys:
    if (indexer := next((each.indexer for each in model.attentions if each.indexer), None)) is None:
        return {}
    return {"index_n_heads": indexer.heads, "index_head_dim": indexer.head_dim, "index_topk": indexer.top_k}


def deepseek_v32(config: Config) -> Traits:
    by_layer(config, "layer_types", _INDEXED)
    config.count("q_lora_rank")  # the indexer's queries come from that latent
    layers = layer_stack(config, moe=moe_by_layer(config, config.optional_count("first_k_dense_replace") or 0))
    config.overruled("moe_layer_freq", 1)
    return with_shared_experts(config, latent_attention(config) | {"indexer": _indexer(config)}, layers)


def glm_moe_dsa(config: Config) -> Traits:
    """Some layers may take an earlier layer's choice of keys."""
    traits, kinds = deepseek_v32(config), {"full": False, "F": False, "shared": True, "S": True}
    borrowed = by_layer(config, "indexer_types", kinds) or by_layer(config, "index_topk_pattern", kinds)
    if borrowed is None:
        period, offset = config.optional_count("index_topk_freq") or 1, config.count("index_skip_topk_offset", least=0)
        borrowed = [max(index - offset + 1, 0) % period > 0 for index in range(len(traits["layers"]))]
    own = traits["attention"]
    borrowing = own | {"indexer": own["indexer"] | {"borrowed": True}}
    module = own if traits["mtp_layers"] and borrowed[-1] else None
    return traits | with_variants(traits["layers"], [borrowing if each else own for each in borrowed], module)


def _write_indexer_types(model: Architecture) -> Keys:
    indexers = [getattr(model.attention_of(layer), "indexer", None) for layer in model.layers]
    return {"indexer_types": ["shared" if indexer and indexer.borrowed else "full" for indexer in indexers]}


def deepseek_v4(config: Config) -> Traits:
    """Every layer has the window, and most attend to a compressed past too. It has one shared expert, always."""
    count, head_dim = config.count("num_hidden_layers"), config.count("head_dim")
    kinds = (
        by_layer(config, "layer_types", {kind: kind for kind in (_WINDOW, _SPARSE, _HEAVY)})
        or by_layer(config, "compress_ratios", {0: _WINDOW} | {rate: kind for kind, rate in _RATES.items()})
        or [_SPARSE if index > 1 and index % 2 else _HEAVY for index in range(count)]
    )
    with located(within="compress_rates"):
        listed = config.section("compress_rates", defaults=_RATES)
        rates = {kind: listed.count(kind) for kind in _RATES}
    for kind, key in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca")):
        rates[kind] = config.optional_count(key, least=1) or rates[kind]
    stated_dim = config.optional_count("qk_rope_head_dim", least=1)
    fraction = config.real("partial_rotary_factor", most=1) or (
        stated_dim / head_dim if stated_dim else _V4_ROTATED_FRACTION
    )
    compressed = {
        "query_rank": config.count("q_lora_rank"),
        "rope_dim": int(head_dim * fraction),
        "output_groups": config.count("o_groups"),
        "output_rank": config.count("o_lora_rank"),
    }
    heads = {"num_heads": config.count("num_attention_heads"), "num_kv_heads": 1, "head_dim": head_dim}
    plain = heads | {"sinks": True, "dropout": config.number("attention_dropout") > 0}
    by_kind = {kind: plain | {"compressed": compressed | {"ratio": rates.get(kind, 0)}} for kind in (_WINDOW, *_RATES)}
    if _SPARSE in kinds:
        by_kind[_SPARSE]["indexer"] = _indexer(config)
    if config.get("hidden_act") not in ("silu", "swish"):
        raise InputError("only silu is modelled with this family's clamps", field="hidden_act")
    config.overruled("n_shared_experts", 1)
    config.overruled("num_key_value_heads", 1)
    width, modules = config.count("moe_intermediate_size"), mtp_layers(config)
    if config.optional_count("intermediate_size") not in (None, width):
        problem = f"is another name for moe_intermediate_size in this family, and that is {width}"
        raise InputError(problem, field="intermediate_size", fix="Remove one of the two.")
    layers = layer_stack(config, moe=True, window=config.count("sliding_window"))
    traits = decoder(
        config,
        plain,
        layers,
        mlp_size=width,
        mlp_bias=config.flag("mlp_bias"),
        activation="bounded_silu",
        norm="rms_fp32_scale",
        experts=experts(config, "moe_intermediate_size", shared_mlp_size=width),
        hyper_connections={
            "streams": config.count("hc_mult"),
            "sinkhorn_iterations": config.count("hc_sinkhorn_iters"),
        },
        mtp_layers=modules,
    )
    return traits | with_variants(layers, [by_kind[kind] for kind in kinds], by_kind[_WINDOW] if modules else None)


def _write_v4(model: Architecture) -> Keys:
    keys = writes.decoder(model) | writes.one_window(model) | writes.mtp(model) | _write_indexer(model)
    keys |= writes.expert_keys("n_routed_experts", "moe_intermediate_size")(model)
    del keys["intermediate_size"]  # another name for the experts' width here
    kinds, rates = [], dict(_RATES)
    for attention in map(model.attention_of, model.layers):
        ratio = attention.compressed.ratio if attention and attention.compressed else 0
        kinds.append(_SPARSE if attention and attention.indexer else _HEAVY if ratio else _WINDOW)
        rates |= {kinds[-1]: ratio} if ratio else {}
    if compressed := model.attention.compressed:
        keys |= {"q_lora_rank": compressed.query_rank, "qk_rope_head_dim": compressed.rope_dim}
        keys |= {"o_groups": compressed.output_groups, "o_lora_rank": compressed.output_rank}
    if streams := model.hyper_connections:
        keys |= {"hc_mult": streams.streams, "hc_sinkhorn_iters": streams.sinkhorn_iterations}
    return keys | {"layer_types": kinds, "compress_rates": rates}


def _v4_rope(config: Config, model: Architecture) -> Traits:
    """A config's one scaling is that of the compressed layers, whose YaRN leaves the scores' scale alone."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    stated = config.section(key)
    config.get("partial_rotary_factor")  # a shape, as it is in the sections
    if stated.get("main") and stated.get("compress"):
        main, compress = stated.section("main"), stated.section("compress")
    else:
        main = config.section("rope_parameters.main")
        compress = config.section(key, defaults={"attention_factor": 1.0}).without("rope_theta")
    found = {}
    for name, section, base_key in (("rope", main, "rope_theta"), ("compressed_rope", compress, "compress_rope_theta")):
        section.get("partial_rotary_factor")
        found[name] = section_rope(config, model, key, section, base_key, None, {}).model_copy(
            update={"interleaved": True}
        )
    return found


def _write_v4_rope(values: Numerics) -> Keys:
    main, compressed = values.rope or Rope(), values.compressed_rope or Rope()
    scaling = numerics_writer.scaling_keys(compressed)
    scaling = {"attention_factor": None} | scaling if scaling["rope_type"] == "yarn" else scaling
    return {"rope_theta": main.base, "compress_rope_theta": compressed.base, "rope_scaling": scaling}


def _v4_router(config: Config, model: Architecture) -> Traits:
    """The first layers route by a fixed table of token ids, which costs what a router does."""
    with located(within="scoring_func"):
        score = parse_choice(config.get("scoring_func"), ("sqrtsoftplus", "sigmoid"))
    hashed = by_layer(config, "mlp_layer_types", {"hash_moe": True, "moe": False})
    if hashed and hashed != sorted(hashed, reverse=True):
        config.leave("mlp_layer_types")
    count = sum(hashed) if hashed else min(config.count("num_hash_layers", least=0), model.num_layers)
    config.expect("topk_method", "noaux_tc")
    config.expect("norm_topk_prob", True)
    scale = config.real("routed_scaling_factor")
    router = numerics.router(config, score=score, scale=scale, normalize_top_k=True, balancing_bias=True)
    return router | {"family_keys": [("num_hash_layers", count)]}


_WRITE_V4_ROUTER = numerics_writer.joined(
    numerics_writer.router_keys(
        scoring_func="score", routed_scaling_factor="scale", router_aux_loss_coef="aux_loss_coefficient"
    ),
    carried("num_hash_layers").write,
)
_DSA = {"n_shared_experts": 1, "first_k_dense_replace": 3, "index_topk": 2048, "index_head_dim": 128}
_DSA_NUMERICS = (DECODER, INTERLEAVED_ROPE, BIASED_ROUTER, only("rope_interleave", True))
_DSA_ROUTER = {"routed_scaling_factor": 2.5, "norm_topk_prob": True}

FAMILIES = {
    "deepseek_v32": Family(
        deepseek_v32,
        sized(
            7168,
            61,
            128,
            128,
            18432,
            129280,
            index_n_heads=64,
            **moe(256, 8, 2048, n_group=8, topk_group=4),
            **latent(1536, 512, 128, 128),
            **_DSA,
        ),
        (*DEEPSEEK_WRITERS, _write_indexer),
        _DSA_NUMERICS,
        usual(1e-6, 163840, **_DSA_ROUTER),
    ),
    "glm_moe_dsa": Family(
        glm_moe_dsa,
        sized(
            6144,
            78,
            64,
            64,
            12288,
            154880,
            index_n_heads=32,
            index_skip_topk_offset=2,
            **moe(256, 8, 2048),
            **latent(2048, 512, 192, 256),
            **_DSA,
        ),
        (*DEEPSEEK_WRITERS, _write_indexer, _write_indexer_types),
        (*_DSA_NUMERICS, only("indexer_rope_interleave", True)),
        usual(1e-5, 202752, **_DSA_ROUTER),
    ),
    "deepseek_v4": Family(
        deepseek_v4,
        sized(
            4096,
            43,
            64,
            1,
            None,
            129280,
            head_dim=512,
            q_lora_rank=1024,
            o_groups=8,
            o_lora_rank=1024,
            sliding_window=128,
            index_n_heads=64,
            index_head_dim=128,
            index_topk=512,
            hc_mult=4,
            hc_sinkhorn_iters=20,
            **moe(256, 6, 2048),
        ),
        (_write_v4,),
        (
            DECODER,
            Numeric(_v4_rope, _write_v4_rope),
            Numeric(_v4_router, _WRITE_V4_ROUTER),
            scales(swiglu_limit="swiglu_limit"),
            carried("hc_eps"),
        ),
        usual(
            1e-6,
            1048576,
            compress_rope_theta=160000.0,
            scoring_func="sqrtsoftplus",
            routed_scaling_factor=1.5,
            num_hash_layers=3,
            swiglu_limit=10.0,
            hc_eps=1e-6,
            **AUX_LOSS,
        ),
    ),
}
