"""Qwen's `qwen4_exp`: Qwen3.5's hybrid with an indexer, several residual streams and n-gram tables."""

from functools import lru_cache
from itertools import count, islice
from math import isqrt

from ...architecture.model import Architecture, Layer
from ...base.errors import InputError
from ...base.limits import check_limit
from ...base.messages import located
from ...base.scalars import parse_choice
from . import shapes_writer as writes
from .config import Config
from .family import Family, Keys, Numeric, moe, sized
from .linear_attention import GATED_DELTA, QWEN_NUMERICS, gated_delta_model, write_gated_delta
from .numerics_parts import AUX_LOSS, QWEN_ROUTER, carried, usual
from .parts import Traits

_MOST_NGRAM_HEADS = 256  # in all layers together; a prime is sought for each
_HASHING = {
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}


def qwen4_exp(config: Config) -> Traits:
    traits = gated_delta_model(config, lambda index: True, ("indexed_attention", "qwen_sparse_attention"))
    if any(layer.mixer == "attention" for layer in traits["layers"]):
        if config.optional_count("indexer_kv_heads") not in (None, 1):
            raise InputError("the indexer has one key head", field="indexer_kv_heads", fix="Set it to 1.")
        traits["attention"]["indexer"] = {
            "heads": config.count("indexer_n_heads"),
            "head_dim": config.count("indexer_head_dim"),
            "top_k": config.count("indexer_budget"),
            "pooling": config.count("indexer_compress_ratio"),
        }
    if traits["gated_delta"]:
        with located(within="output_gate_type"):
            gate = parse_choice(config.get("output_gate_type") or "silu", ("silu", "sigmoid"))
        traits["gated_delta"]["sigmoid_gate"] = gate == "sigmoid"
    streams = {"streams": config.count("hc_count", least=2), "gate_rank": config.count("hc_lowrank")}
    return traits | {"hyper_connections": streams} | _ngram_tables(config, traits["layers"])


def _ngram_tables(config: Config, layers: list[Layer]) -> Traits:
    """Each head of each table has a prime number of rows of its own."""
    numbers = sorted(set(config.counts("ple_layer_ids") or ()))
    if not numbers:
        return {}
    if numbers[0] < 1 or numbers[-1] > len(layers):
        raise InputError(f"must be layers from 1 to {len(layers)}", field="ple_layer_ids")
    heads = (config.count("ngram_size", least=2) - 1) * config.count("heads_per_ngram")
    check_limit(heads * len(numbers), _MOST_NGRAM_HEADS, "n-gram heads", field="heads_per_ngram")
    width = config.optional_count("ple_embed_dim", least=1) or config.count("hidden_size")
    if width % heads:
        raise InputError(f"the {heads} n-gram heads do not divide {width}", field="ple_embed_dim")
    primes = _primes_from(config.count("ngram_vocab_size_base"), heads * len(numbers))
    multiple, layers = config.count("make_ngram_vocab_size_divisible_by"), list(layers)
    for table, number in enumerate(numbers):
        rows = sum(primes[table * heads : (table + 1) * heads])
        layers[number - 1] = layers[number - 1].model_copy(update={"ngram_rows": rows + -rows % multiple})
    embedding = {"width": width, "heads": heads, "conv_kernel": config.count("ple_conv_kernel_size")}
    return {"layers": layers, "ngram_embedding": embedding}


@lru_cache(maxsize=16)
def _primes_from(least: int, how_many: int) -> tuple[int, ...]:
    primes = (number for number in count(max(least, 2)) if all(number % by for by in range(2, isqrt(number) + 1)))
    return tuple(islice(primes, how_many))


def _write(model: Architecture) -> Keys:
    keys: Keys = {"ple_layer_ids": [index + 1 for index, layer in enumerate(model.layers) if layer.ngram_rows]}
    if model.gated_delta and model.gated_delta.sigmoid_gate:
        keys["output_gate_type"] = "sigmoid"
    if indexer := model.attention.indexer:
        keys |= {"indexer_n_heads": indexer.heads, "indexer_kv_heads": 1, "indexer_head_dim": indexer.head_dim}
        keys |= {"indexer_budget": indexer.top_k, "indexer_compress_ratio": indexer.pooling}
    if streams := model.hyper_connections:
        keys |= {"hc_count": streams.streams, "hc_lowrank": streams.gate_rank}
    if embedding := model.ngram_embedding:
        keys |= {"ple_embed_dim": embedding.width, "ple_conv_kernel_size": embedding.conv_kernel}
    return keys


def _end_of_document(config: Config, model: Architecture) -> Traits:
    """N-grams stop there, so its token is part of the model."""
    if not model.ngram_embedding or (stated := config.get("eos_token_id")) in (None, []):
        return {}
    tokens = config.counts("eos_token_id") if isinstance(stated, list) else None
    return {"family_keys": [("eos_token_id", tokens[0] if tokens else config.count("eos_token_id", least=0))]}


FAMILIES = {
    "qwen4_exp": Family(
        qwen4_exp,
        sized(
            2048,
            40,
            16,
            2,
            None,
            248320,
            hc_count=4,
            hc_lowrank=320,
            ple_conv_kernel_size=4,
            **GATED_DELTA,
            **_HASHING,
            **moe(512, 10, 512, shared_expert_intermediate_size=512),
        ),
        (write_gated_delta, writes.qwen_experts, _write),
        (*QWEN_NUMERICS, QWEN_ROUTER, carried(*_HASHING), Numeric(_end_of_document, carried("eos_token_id").write)),
        usual(1e-6, 32768, norm_topk_prob=True, **AUX_LOSS),
        model_type="qwen4_exp_text",
    )
}
