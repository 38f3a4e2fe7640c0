"""nanotron's YAML. Its 3D parallelism and ZeRO-1 are nearest to Megatron's."""

from typing import Any

from ..findings import ACCUMULATION, Basis, Findings
from .common import Config, put_no_master_weights, put_optimizer, put_total_tokens
from .options import Options

_MODEL = "model.model_config"
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_HARMLESS = (
    *("lighteval", "data_stages", "model.ddp_bucket_cap_mb", "optimizer.optimizer_factory"),
    *(f"{_MODEL}.{name}" for name in ("_fused_rms_norm", "_fused_rotary_emb", "_use_qkv_packed")),
    "parallelism.tp_recompute_allgather",
)


def is_nanotron(config: Config) -> bool:
    return config.has(
        "tokens.sequence_length", "tokens.micro_batch_size", "parallelism.pp_engine", "parallelism.tp_mode"
    )


def read_nanotron(config: Config) -> list[Findings]:
    options = config.options("nanotron config")
    options.found.state("software.framework", "generic", "nanotron")
    options.found.note("nanotron is planned as `generic`, which has Megatron's costs and none of its launch rules")
    _model(options)
    options.put("train.seq_len", options.size("tokens.sequence_length"), "tokens.sequence_length")
    options.put_count("layout.micro_batch_size", "tokens.micro_batch_size")
    options.put_count(ACCUMULATION, "tokens.batch_accumulation_per_replica")
    put_total_tokens(options, "tokens.train_steps")
    _layout(options)
    options.put("train.precision", options.dtype("model.dtype", otherwise="bf16"), "model.dtype")
    put_optimizer(options, "optimizer.optimizer_factory.name")
    if not options.flag(key := "optimizer.accumulate_grad_in_fp32", otherwise=True):  # it also holds the fp32 weights
        options.put("train.gradient_dtype", "bf16", key)
        put_no_master_weights(options, key)
    attention = f"{_MODEL}._attn_implementation"
    options.put("software.attention", "unfused" if options.word(attention) == "eager" else "flash", attention)
    for name, value in {"cuda_graphs": "none", "tp_overlap": False, "fused_loss": False}.items():
        options.found.default(f"software.{name}", value, "nanotron")
    if options.flag(key := f"{_MODEL}._use_doc_masking"):
        options.list_key(key, "rows are priced as one document; --set train.mean_document_len=N gives theirs")
    options.ignore(*_HARMLESS)
    return [options.finish()]


def _layout(options: Options) -> None:
    options.put("layout.dp", options.size("parallelism.dp"), "parallelism.dp")
    tp = options.put_count("layout.tp", "parallelism.tp")
    options.put_count("layout.cp", "parallelism.context_parallel_size")
    if options.put_count("layout.pp", "parallelism.pp") > 1:
        key = "parallelism.pp_engine"
        options.put(
            "layout.schedule", options.choice(key, among={"afab": "gpipe", "1f1b": "1f1b"}, otherwise="gpipe"), key
        )
        options.found.note("nanotron splits the layers by their FLOPs; a balanced split was taken")
    options.not_modelled(
        *["parallelism.expert_parallel_size"] * (options.count("parallelism.expert_parallel_size") > 1)
    )
    key = "parallelism.tp_mode"
    options.put("layout.sequence_parallel", tp > 1 and options.word(key) == "reduce_scatter", key)
    options.ignore("parallelism.pp_engine", "parallelism.tp_linear_async_communication")
    options.put("layout.zero", options.count("optimizer.zero_stage", otherwise=0, least=0), "optimizer.zero_stage")
    key = "parallelism.recompute_layer"
    options.put("layout.recompute", "full" if options.flag(key) else "none", key)


def _model(options: Options) -> None:
    """Its keys are Hugging Face's, less the model's type."""
    sizes = {name: options.size(f"{_MODEL}.{name}") for name in _SIZES}
    if options.under(f"{_MODEL}.moe_config") or not all(sizes.values()):
        return options.found.ask("model", f"{_MODEL} is not a whole dense model like Llama")
    model: dict[str, Any] = {"model_type": "llama", **sizes}
    model["num_key_value_heads"] = options.size(f"{_MODEL}.num_key_value_heads") or sizes["num_attention_heads"]
    model["tie_word_embeddings"] = options.flag(f"{_MODEL}.tie_word_embeddings")
    if options.flag(f"{_MODEL}.attention_bias"):
        model["model_type"] = "qwen2"  # biases on the queries, keys and values only
    model["max_position_embeddings"] = options.count(f"{_MODEL}.max_position_embeddings", otherwise=2048)
    options.not_modelled(f"{_MODEL}.sliding_window_size")
    return options.found.state("model", model, _MODEL, Basis.STATED)
