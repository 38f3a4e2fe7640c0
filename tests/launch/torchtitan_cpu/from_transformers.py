"""Renames and restacks the weights of a transformers model for torchtitan's. It changes no value."""

import torch

RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "linear_attn": "attention",
    "mlp.gate.moe_statics.": "mlp.gate.",
    "o_proj": "wo",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "q_a_layernorm": "q_norm",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "inner_attention.wkv_b",
    "mlp.gate.e_score_correction_bias": "mlp.expert_bias_E",
    "mlp.e_score_correction_bias": "mlp.expert_bias_E",
    "mlp.router.": "mlp.router.gate.",
    "mlp.gate.": "mlp.router.gate.",
    "shared_expert.": "shared_experts.",
    "shared_expert_gate": "shared_experts.gate",
    "mlp.": "feed_forward.",
    "down_proj.weight": "w2.weight",
}
COMPRESSED_RENAMED = {
    "compressor.indexer.scorer.": "indexer.",
    "compressor.indexer.wq_b": "indexer.wq_b",
    "compressor.indexer.": "indexer.compressor.",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "kv_proj": "wkv",
    "q_a_norm": "q_norm",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink.weight",
    "attn_hc.": "hc_attn_pre.hc_",
    "ffn_hc.": "hc_ffn_pre.hc_",
    "router.gate.tid2eid": "router.tid2eid",
}


def torchtitan_weights(theirs, model):
    weights, compressed = {}, hasattr(model, "hc_head")
    for name, weight in theirs.items():
        for old, new in (RENAMED | COMPRESSED_RENAMED if compressed else RENAMED).items():
            name = name.replace(old, new)
        if "attention.compressor." in name and name not in model.state_dict():
            name = name.replace("compressor", "compressor_128")
        weights[name] = weight[:, None] if "attn_sink" in name else weight
    if compressed:  # a layer that routes by hash never reads its balancing bias
        weights = {name: bias for name, bias in model.state_dict().items() if "expert_bias" in name} | weights
    for name in list(weights):
        if name.endswith("gate_proj.weight"):
            mlp = name.removesuffix("gate_proj.weight")
            weights[f"{mlp}w13.weight"] = torch.stack([weights.pop(name), weights.pop(f"{mlp}up_proj.weight")])
        elif name.endswith("experts.gate_up_proj"):
            _stack_experts(weights, name.removesuffix("experts.gate_up_proj"))
        elif name.endswith("conv1d.weight"):
            _split_delta_net(weights, name.removesuffix("conv1d.weight"), model)
        elif name.endswith("expert_bias_E"):
            weights[name] = weights[name].flatten()
        elif ".q_proj." in name:
            prefix, kind = name.split(".q_proj.")
            attention = model.get_submodule(prefix)
            if hasattr(attention, "wq"):
                for part in "qkv" if hasattr(attention, "wk") else "q":
                    weights[f"{prefix}.w{part}.{kind}"] = weights.pop(f"{prefix}.{part}_proj.{kind}")
                continue
            parts = [weights.pop(f"{prefix}.{part}_proj.{kind}") for part in "qkv"]
            weights[f"{prefix}.qkv_linear.wqkv.{kind}"] = _fuse_qkv(parts, attention)
    return weights


def _split_delta_net(weights, prefix, model):
    net = model.get_submodule(prefix[:-1])
    keys, values, heads = len(net.conv_q.weight), len(net.conv_v.weight), len(net.A_log)
    convolutions = weights.pop(f"{prefix}conv1d.weight").split([keys, keys, values])
    parts = {f"conv_{name}": part for name, part in zip("qkv", convolutions, strict=True)}
    packed = {"qkv": [keys, keys, values], "qkvz": [keys, keys, values, values], "ba": [heads, heads]}
    for names, widths in packed.items():
        if (weight := weights.pop(f"{prefix}in_proj_{names}.weight", None)) is not None:
            groups = 1 if names == "qkv" else keys // net.key_head_dim  # Qwen3-Next packs by key head
            split = weight.unflatten(0, (groups, -1)).split([width // groups for width in widths], 1)
            parts |= {f"in_proj_{name}": part.flatten(0, 1) for name, part in zip(names, split, strict=True)}
    weights |= {f"{prefix}{name}.weight": part for name, part in parts.items()}


def _fuse_qkv(parts, attention):
    """Each KV head's queries, then its key and value."""
    parts = [part.unflatten(0, (attention.n_kv_heads, -1, attention.head_dim)) for part in parts]
    if type(attention.rope).__name__ == "ComplexRoPE" and attention.rope.config.scaling == "llama":
        parts[:2] = [part.unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3) for part in parts[:2]]
    return torch.cat(parts, dim=1).flatten(0, 2)


def _stack_experts(weights, moe):
    up, down = weights.pop(f"{moe}experts.gate_up_proj"), weights.pop(f"{moe}experts.down_proj")
    if f"{moe}experts.down_proj_bias" in weights:  # gpt-oss: inputs first, and gate and up alternate
        up, down = up.unflatten(2, (-1, 2)).permute(0, 3, 2, 1), down.mT
        weights[f"{moe}routed_experts.w13.bias"] = (
            weights.pop(f"{moe}experts.gate_up_proj_bias").unflatten(1, (-1, 2)).mT
        )
        weights[f"{moe}routed_experts.w2.bias"] = weights.pop(f"{moe}experts.down_proj_bias")
    else:
        up = up.unflatten(1, (2, -1))
    weights[f"{moe}routed_experts.w13.weight"], weights[f"{moe}routed_experts.w2.weight"] = up, down
