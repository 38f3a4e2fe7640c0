"""Transformer Engine's own choice of an attention backend, run from its source without its compiled parts.

cuDNN's answer is compiled, so here it takes every shape. FlashAttention 2 counts as installed.
"""

import ast
import os
import sys
from functools import cache
from types import ModuleType
from unittest import mock

SOURCE = "transformer_engine/transformer_engine/pytorch/attention/dot_product_attention/utils.py"
SWITCHES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}


@cache
def _selector(frameworks):
    module = sys.modules["attention_selector"] = ModuleType("attention_selector")
    tree = ast.parse((frameworks / SOURCE).read_text())
    for node in list(tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom) and "transformer_engine" in ast.unparse(node):
            tree.body.remove(node)
            vars(module).update({alias.asname or alias.name: mock.MagicMock() for alias in node.names})
    exec(compile(tree, SOURCE, "exec"), vars(module))
    module.te.__version__ = "2.17.1"
    module.get_cudnn_version = lambda: (9, 20, 0)
    module.FlashAttentionUtils.version = module.FlashAttentionUtils.max_version
    module.FlashAttentionUtils.set_flash_attention_version()
    return module


def attention_backends(frameworks, config, windows, capability, packed):
    """Raises if a layer has none. The assertions are those of TE's context parallelism, which runs only on a GPU."""
    selector, tp, cp = _selector(frameworks), config.tensor_model_parallel_size, config.context_parallel_size
    selector.get_device_compute_capability = lambda: capability
    latent, kinds = config.multi_latent_attention, config.cp_comm_type
    heads, kv_heads = config.num_attention_heads // tp, max(config.num_query_groups // tp, 1)
    chosen = set()
    for window, kind in set(zip(windows, kinds if isinstance(kinds, list) else [kinds] * len(windows), strict=True)):
        layer = selector.AttentionParams(
            qkv_dtype=config.params_dtype,
            qkv_layout="thd_thd_thd" if packed else "sbhd_sbhd_sbhd",
            num_heads=heads,
            num_gqa_groups=kv_heads,
            head_dim_qk=config.qk_head_dim + config.qk_pos_emb_head_dim if latent else config.kv_channels,
            head_dim_v=config.v_head_dim if latent else config.kv_channels,
            attn_mask_type="padding_causal" if packed else "causal",
            window_size=window or (-1, 0),
            core_attention_bias_shape=None,
            attention_dropout=config.attention_dropout,
            context_parallel=cp > 1,
            cp_comm_type=kind,
            cp_size=cp,
            softmax_type=config.softmax_type,
        )
        switches = {name: str(int(backend == config.attention_backend.name)) for backend, name in SWITCHES.items()}
        with mock.patch.dict(os.environ, switches):
            available = selector.get_attention_backend(layer)[-1]
        assert any(available), "no attention backend"
        if cp > 1:
            assert kind in ("a2a", "all_gather") or (kind == "p2p" and not window), f"no {kind} for this layer"
            assert not (packed and kind == "all_gather"), "no all_gather for packed documents"
            assert kind != "a2a" or heads % cp == kv_heads % cp == 0, "cp does not divide the heads"
        chosen.update(backend for backend, usable in zip(SWITCHES, available, strict=True) if usable)
    return sorted(chosen)
