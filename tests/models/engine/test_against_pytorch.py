"""Memory under the framework `transformers`, against PyTorch running small models of each family on the CPU.

Three kernels are given a GPU's allocations: attention is cuDNN's, dropout keeps a Boolean mask, and softmax backward
has a temporary. Matmuls return zeros, since only sizes matter here.
"""

import sys
import weakref
from contextlib import contextmanager

import pytest

from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.base.values import GIB
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.graph.policy import KEEP_ALL
from meshplan.models.graph.tensors import Tokens
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.layout.axes import Axes, Mesh, MicroBatch, Sharding
from meshplan.models.memory.instants import WORKSPACE_BYTES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

aten = torch.ops.aten

NESTED = ("gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe", "qwen4_exp")
BUILT_AS = {"kimi_k2": "deepseek_v3"} | {family: f"{family}_text" for family in NESTED}
SEQ_LEN = 128
QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
DEEPSEEK_MOE = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
DEEPSEEK_MOE |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
LATENT = {"kv_lora_rank": 48, "q_lora_rank": 80, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= DEEPSEEK_MOE | {"num_key_value_heads": 4}
WINDOWS = {"head_dim": 48, "sliding_window": 64}
INDEXER = {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 16}
GATED_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 24, "head_dim": 64}
GATED_DELTA |= {"linear_value_head_dim": 40, "layer_types": ["full_attention", "linear_attention"] * 2}
GATED_DELTA_MOE = GATED_DELTA | QWEN_MOE | {"shared_expert_intermediate_size": 200}
KIMI_DELTA = {"kda_layers": [1, 2, 4], "full_attn_layers": [3], "num_heads": 2, "head_dim": 24}
TRAITS = {
    "mistral": {"sliding_window": SEQ_LEN},  # a window of the whole sequence already makes a mask
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3": {"head_dim": 48},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 200},
    "qwen3_moe": QWEN_MOE,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "kimi_k2": LATENT,
    "glm4_moe": DEEPSEEK_MOE | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 136},
    "gemma2": WINDOWS,
    "gemma3": WINDOWS | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi3": {"sliding_window": 2 * SEQ_LEN, "resid_pdrop": 0.1},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72},
    "llama4": {"head_dim": 32, "num_local_experts": 8, "intermediate_size": 200, "intermediate_size_mlp": 448}
    | {"interleave_moe_layer_step": 2, "attention_chunk_size": 64},
    "nemotron": {"head_dim": 32},
    "qwen2": {"attention_dropout": 0.1},
    "apertus": {"hidden_act": "xielu"},
    "deepseek_v32": LATENT | INDEXER,
    "deepseek_v4": INDEXER
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72, "num_hash_layers": 1}
    | {"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 80, "sliding_window": 32}
    | {"intermediate_size": 72, "o_groups": 2, "o_lora_rank": 40, "compress_ratios": [0, 4, 128, 4]},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 72, "moe_layer_start_index": 1},
    "gemma4_text": WINDOWS
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 96, "attention_k_eq_v": True}
    | {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 72},
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": LATENT | INDEXER,
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"], "position_embedding_type": "nope"}
    | {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 24, "mamba_chunk_size": 64}
    | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 72, "shared_intermediate_size": 200},
    "hy_v3": QWEN_MOE | {"head_dim": 48},
    "kimi_linear": {key: LATENT[key] for key in LATENT if key not in DEEPSEEK_MOE}
    | {"num_experts": 8, "num_experts_per_token": 3, "moe_intermediate_size": 72, "q_lora_rank": None}
    | {"linear_attn_config": KIMI_DELTA},
    "mimo_v2_flash": WINDOWS
    | {"v_head_dim": 32, "num_key_value_heads": 1, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 48, "intermediate_size": 72},
    "mistral4": LATENT | {"head_dim": 48},
    "nemotron_h": {"hybrid_override_pattern": "M*-*EM", "num_hidden_layers": 6, "head_dim": 48, "chunk_size": 32}
    | {"mamba_num_heads": 8, "mamba_head_dim": 40, "ssm_state_size": 24, "n_groups": 2, "moe_latent_size": 56}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
    | {"moe_shared_expert_intermediate_size": 200},
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA_MOE,
    "qwen3_next": GATED_DELTA_MOE,
    "qwen4_exp_text": GATED_DELTA_MOE
    | {"hc_count": 4, "hc_lowrank": 24, "output_gate_type": "sigmoid", "ple_layer_ids": [4], "ple_embed_dim": 96}
    | {"ngram_vocab_size_base": 100, "heads_per_ngram": 2, "indexer_n_heads": 2, "indexer_kv_heads": 1}
    | {"indexer_head_dim": 64, "indexer_budget": 32, "indexer_compress_ratio": 4},
    "seed_oss": {"head_dim": 48, "attention_dropout": 0.0},
}
VARIANTS = {
    "gemma4 with inputs for each layer": (
        "gemma4",
        {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 512, "enable_moe_block": False}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": False},
    ),
    "glm_moe_dsa with shared indexers": ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}),
    "nemotron_h with one group": ("nemotron_h", {"n_groups": 1, "moe_latent_size": None, "chunk_size": 64}),
    "qwen3_5 with wide heads": ("qwen3_5", {"linear_num_key_heads": 4, "linear_key_head_dim": 128}),
    "kimi_linear with wide heads": ("kimi_linear", {"linear_attn_config": KIMI_DELTA | {"head_dim": 64}}),
}


def config_of(family, vocab_size=512, **more):
    if family == "gpt2":
        shape = {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": SEQ_LEN}
    elif family == "mpt":
        shape = {"d_model": 128, "n_layers": 4, "n_heads": 4, "max_seq_len": SEQ_LEN}
    else:
        shape = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 448}
        shape |= {} if family == "gpt_neox" else {"num_key_value_heads": 2}
    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model_type = BUILT_AS.get(family, family)
    return {"model_type": model_type, **shape, **tokens, **TRAITS.get(family, TRAITS.get(model_type, {})), **more}


class CudnnAttention(torch.autograd.Function):
    """Saves its inputs, a log-sum-exp, and an output that is laid out as the queries are."""

    @staticmethod
    def forward(context, query, key, value, mask):
        order = sorted(range(4), key=query.stride, reverse=True)
        output = torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype).zero_()
        context.save_for_backward(query, key, value, mask, output, torch.empty(query.shape[:3]))
        return output

    @staticmethod
    def backward(context, _):
        return *map(torch.zeros_like, context.saved_tensors[:3]), None


class DeltaRuleKernel(torch.autograd.Function):
    """Saves what flash-linear-attention 0.6 does: contiguous inputs, decays in fp32, and rows of each chunk."""

    @staticmethod
    def forward(context, query, key, value, decay, beta):
        rows = value.new_empty(*value.shape[:3], 128 if decay.ndim == 4 else 64)
        context.save_for_backward(query.clone(), key.clone(), value.contiguous(), decay.float().clone(), beta, rows)
        return value.new_zeros(value.shape)


class MambaKernel(torch.autograd.Function):
    """Saves what mamba-ssm does, in the function that runs from the convolution to the output's projection."""

    @staticmethod
    def forward(context, projected, output_weight):
        context.save_for_backward(projected, projected.new_empty(*projected.shape[:2], output_weight.shape[1]))
        return projected.new_zeros(*projected.shape[:2], len(output_weight))


def install_scan_kernels(model, monkeypatch):
    """Their libraries need a GPU. These stand-ins test what the model code around them saves."""

    def delta_rule(query, key, value, g, beta, **_):
        return DeltaRuleKernel.apply(query, key, value, g, beta), None

    def mamba(projected, *_, outproj_weight, **__):
        return MambaKernel.apply(projected, outproj_weight)

    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", delta_rule, raising=False)
    monkeypatch.setattr(code, "chunk_kimi_delta_attention", delta_rule, raising=False)
    monkeypatch.setattr(code, "mamba2_split_conv1d_scan_combined", mamba, raising=False)


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    def attention(query, key, value, attn_mask=None, **_):
        additive = None if attn_mask is None else torch.zeros(attn_mask.shape, dtype=query.dtype)
        return CudnnAttention.apply(query, key, value, additive)

    def dropout(tensor, p=0.5, training=True, inplace=False):
        return torch.native_dropout(tensor, p, True)[0] if p else tensor

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)


class Allocations(TorchDispatchMode):
    """The bytes of every live tensor that an op has made, and their peak."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live_bytes, self.peak_bytes = {}, 0, 0

    def record(self, key, size):
        self.live_bytes += size - self.sizes.pop(key, 0)
        self.sizes[key] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def forget(self, key):
        self.live_bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op in (aten.mm.default, aten.bmm.default, aten.addmm.default):
            result = args[-1].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        elif op is aten._grouped_mm.default:
            groups = [len(args[2])] if args[1].ndim == 2 else []
            result = args[0].new_zeros(*groups, len(args[0]), args[1].shape[-1])
        else:
            result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and id(tensor.untyped_storage()) not in self.sizes:
                storage = tensor.untyped_storage()
                self.record(id(storage), storage.nbytes())
                weakref.finalize(storage, self.forget, id(storage))
        if op is aten._softmax_backward_data.default:
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + result.nbytes)
        return result


def transformers_job(job_of, config, fused, *, ranks=8, size=2, micro_batches=1, seq_len=SEQ_LEN, **layout):
    software = {"framework": "transformers", "attention": "flash" if fused else "unfused", "year": 2026}
    batch = ranks * size * micro_batches
    return job_of(config, ranks, seq_len=seq_len, batch=batch, software=software, micro_batch_size=size, **layout)


def saved_bytes_per_token(model):
    """Of the embedding, each layer and the head: the distinct storages that autograd holds once the loss is known.

    Rotary tables are left out, as they do not grow with the batch.
    """
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    sizes, block, packed = [0] * (len(layers) + 2), [0], []
    for number, layer in enumerate(layers, start=1):
        layer.register_forward_pre_hook(lambda *_, number=number: block.append(number))
        layer.register_forward_hook(lambda *_, number=number: block.append(number + 1))

    def pack(tensor):
        kept = tensor.detach()
        of_positions = sorted(tensor.shape[:-1]) == [1, 1, SEQ_LEN] and tensor.shape[-1] != SEQ_LEN
        packed.extend([(block[-1], weakref.ref(kept))] * (not of_positions))
        return kept

    tokens = torch.randint(model.config.vocab_size, (2, SEQ_LEN))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), Allocations():
        loss = model(input_ids=tokens, labels=tokens).loss
    seen = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    for number, reference in packed:
        if (tensor := reference()) is not None and tensor.untyped_storage().data_ptr() not in seen:
            seen.add(tensor.untyped_storage().data_ptr())
            sizes[number] += tensor.untyped_storage().nbytes() / tokens.numel()
    assert loss.requires_grad
    return sizes


@pytest.fixture
def without_the_unpermuted_rows(monkeypatch):
    """Releases after 5.17, which the graph follows, save the experts' output rows once more, in `index_copy_`."""

    def index_copy(target, dimension, index, rows):
        return target.index_put_((index,), rows)

    monkeypatch.setattr(torch.Tensor, "index_copy_", index_copy)


@pytest.mark.usefixtures("without_the_unpermuted_rows")
@pytest.mark.parametrize("fused", [True, False], ids=["sdpa", "eager"])
@pytest.mark.parametrize("case", [*FAMILIES, *VARIANTS])
def test_each_block_saves_what_autograd_saves(job_of, monkeypatch, case, fused):
    family, keys = VARIANTS.get(case, (case, {}))
    config = config_of(family, **keys)
    built = transformers.AutoConfig.for_model(**config, use_cache=False)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(built), None) or transformers.Mistral4ForCausalLM
    if fused and not model_class._supports_sdpa:
        pytest.skip("this transformers has no SDPA for the family")
    attention = "sdpa" if fused else "eager"
    model = model_class._from_config(built, attn_implementation=attention, dtype=torch.bfloat16)
    if fused:
        install_scan_kernels(model, monkeypatch)
    theirs = saved_bytes_per_token(model.train())

    workload = workload_of(transformers_job(job_of, config | {"model_type": family}, fused))
    blocks = workload.setup.blocks
    kept = [workload.setup.retention(block, KEEP_ALL).kept for block in (blocks.embedding, *blocks.layers, blocks.head)]
    tokens = Tokens(SCALARS, SEQ_LEN, Axes(Mesh(), Sharding(), MicroBatch()))
    ours = [tokens.bytes_of(sizes) / SEQ_LEN for sizes in kept]
    # The graph leaves out a few bytes for each row's statistics.
    assert ours[3:] == pytest.approx(theirs[3:], rel=0.01)
    assert sum(ours) == pytest.approx(sum(theirs), rel=0.01)


class CopiedShards:
    """Stands in for the other ranks' part of an all-gather."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype)

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        output_tensor.view(group.size(), -1)[1:] = input_tensor


class OwnGradients(CopiedShards):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        output_tensor.copy_(input_tensor[: output_tensor.numel()])


def sharded_model(config, layout, fused):
    """As the export shards it: FSDP2 on each layer and at the root, with fp32 shards."""
    config = transformers.AutoConfig.for_model(**config | {"use_cache": False})
    attention = "sdpa" if fused else "eager"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)
    if layout.recompute == "full":
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    mesh, policy = init_device_mesh("cpu", (layout.dp,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=layout.zero == 3 and unit is not model)
        unit.set_custom_all_gather(CopiedShards())
        unit.set_custom_reduce_scatter(OwnGradients())
    return model.train()


@contextmanager
def tracked_rank(ranks, monkeypatch):
    allocations, resize = Allocations(), torch.UntypedStorage.resize_

    def resized(storage, size):  # FSDP frees gathered weights this way, and no op sees it
        if id(storage) in allocations.sizes:
            allocations.record(id(storage), size)
        return resize(storage, size)

    monkeypatch.setattr(torch.UntypedStorage, "resize_", resized)
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with allocations:
            yield allocations
    finally:
        torch.distributed.destroy_process_group()


ROUGH_PEAKS = {"qwen3_5": 0.04, "deepseek_v32": 0.06, "deepseek_v4": 0.08}  # their temporaries are only approximated
FEW_TOKENS = {"size": 1, "seq_len": 16}
TIED = {"vocab_size": 4096, "tie_word_embeddings": True}


@pytest.mark.usefixtures("without_the_unpermuted_rows")
@pytest.mark.parametrize(
    ("family", "keys", "fused", "options"),
    [
        pytest.param("llama", {"vocab_size": 4096}, True, {}, id="at the loss"),
        pytest.param("llama", {"vocab_size": 64}, True, {}, id="in the last layer"),
        pytest.param("olmo2", {"vocab_size": 64}, False, {"seq_len": 256}, id="in the softmax"),
        pytest.param("mixtral", {}, True, FEW_TOKENS | {"recompute": "full"}, id="in the second layer"),
        pytest.param("qwen3", {}, True, FEW_TOKENS | {"micro_batches": 2, "zero": 2}, id="accumulating"),
        pytest.param("llama", {"vocab_size": 4096}, True, FEW_TOKENS, id="reducing the embedding"),
        pytest.param("gemma3", TIED, True, FEW_TOKENS | {"recompute": "full"}, id="adding tied gradients"),
        pytest.param("llama", TIED, True, FEW_TOKENS | {"ranks": 1}, id="on one GPU"),
        *[
            pytest.param(family, {"vocab_size": 64}, False, {"seq_len": 256, "recompute": "full"}, id=f"in {family}")
            for family in ("kimi_linear", "nemotron_h", "qwen4_exp", *ROUGH_PEAKS)
        ],
    ],
)
def test_the_peak_is_that_of_a_step_under_fsdp(job_of, monkeypatch, family, keys, fused, options):
    """Each case peaks at another moment. With only four layers, an error in one layer's terms shows plainly."""
    config = config_of(family, **keys)
    job = transformers_job(job_of, config, fused, **options)
    estimate = estimate_job(job)
    layout, seq_len = estimate.layout, job.train.seq_len
    with tracked_rank(layout.dp, monkeypatch) as allocations:
        model = sharded_model(config, layout, fused)
        moments = [torch.zeros_like(parameter) for parameter in model.parameters() for _ in range(2)]
        tokens = torch.randint(config["vocab_size"], (layout.micro_batch_size, seq_len))
        allocations.peak_bytes = 0
        for _ in range(options.get("micro_batches", 1)):
            model(input_ids=tokens, labels=tokens).loss.backward()
        del moments
    error = ROUGH_PEAKS.get(family, 0.025)
    assert estimate.peak_allocated_gib * GIB - WORKSPACE_BYTES == pytest.approx(allocations.peak_bytes, rel=error)
