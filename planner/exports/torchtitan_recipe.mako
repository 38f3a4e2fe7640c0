<%
    attention, latent, experts = model.attention, model.attention.latent, model.experts
    gpt_oss = family == "GptOss"
    mtp = model.mtp_layers if latent else 0
    windows = not latent and any(layer.window for layer in model.layers)
    dense = not all(layer.moe for layer in model.layers)
    flex = layout.cp > 1
    fp8 = train.precision == "fp8"
    package = {"DeepSeekV3": "deepseek_v3", "GptOss": "gpt_oss", "Qwen3": "qwen3"}[family]
%>\
"""A torchtitan 0.4 recipe, written by meshplan.

% for note in notes:
${note}
% endfor
"""

from functools import partial

from torch import nn
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
% if fused_loss or not mtp:
from torchtitan.components.loss import ${", ".join(["ChunkedLossWrapper"] * fused_loss + ["CrossEntropyLoss"] * (not mtp))}
% endif
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
% if flex or async_tp or fp8:
from torchtitan.config import transform
% endif
from torchtitan.config.configs import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
% if remat:
from torchtitan.distributed.activation_remat import ${remat}
% endif
% if flex:
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
% endif
from torchtitan.models import common
from torchtitan.models.common import config_utils, decoder_sharding
% if flex and latent:
from torchtitan.models.common.attention import MLAAttention, cp_mla
% elif flex:
from torchtitan.models.common.attention import cp_attention
% endif
% if latent or (experts and experts.groups > 1):
from torchtitan.models.deepseek_v3 import flavors as deepseek
% endif
% if gpt_oss:
from torchtitan.models.gpt_oss import flavors as gpt_oss
% endif
from torchtitan.models.${package}.model import ${family}Model, ${family}TransformerBlock
% if mtp:
from torchtitan.models.deepseek_v3.mtp import MTPLoss
% endif
from torchtitan.trainer import Trainer

# Yours to set: the plan does not depend on these.
TOKENIZER_FOLDER = "./assets/tokenizer"
DATASET = "c4"
LEARNING_RATE = 3e-4
ROPE_THETA = 10_000.0
NORM_EPS = 1e-5
MAX_DOCUMENTS_PER_MICROBATCH = ${max(16, layout.micro_batch_size * train.seq_len // 512)}

# The plan.
SEQ_LEN = ${train.seq_len}
DIM = ${model.hidden_size}
VOCAB_SIZE = ${model.vocab_size}
NUM_LAYERS = ${model.num_layers}
% if experts and dense:
DENSE_LAYERS = ${[index for index, layer in enumerate(model.layers) if not layer.moe]}
% endif
% if windows:
WINDOWS = ${[layer.window for layer in model.layers]}
% endif
SEQUENCE_PARALLEL = ${layout.sequence_parallel}
ATTENTION_BACKEND = "${"flex" if flex else "varlen"}"

LINEAR_INIT = {"weight": partial(nn.init.trunc_normal_, std=0.02), "bias": nn.init.zeros_}
NORM_INIT = {"weight": nn.init.ones_}


def parallelism_config() -> ParallelismConfig:
    return ParallelismConfig(
        data_parallel_replicate_degree=${replicate},
        data_parallel_shard_degree=${shard},
        fsdp_reshard_after_forward="${reshard}",
        fsdp_defer_gradient_reduction=False,
        tensor_parallel_degree=${layout.tp},
        enable_sequence_parallel=${layout.sequence_parallel},
        context_parallel_degree=${layout.cp},
% if flex:
        context_parallel_load_balancer=HeadTailCPLoadBalancer.Config(),
% endif
        expert_parallel_degree=${layout.ep},
        pipeline_parallel_degree=${layout.pp},
% if layout.pp > 1:
        pipeline_parallel_schedule="${schedule}",
        num_pp_microbatches=${micro_batches},
        pipeline_parallel_module_fqns_per_model_part=[
% for first, end in chunks:
<%
    names = ["tok_embeddings"] * loop.first + [f"layers.{index}" for index in range(first, end)]
    names += ["norm", "lm_head"] * loop.last
%>\
            [${", ".join(f'"{name}"' for name in names)}],
% endfor
        ],
% endif
    )


def training_config() -> TrainingConfig:
    return TrainingConfig(
        max_context_length=${train.seq_len},
        num_tokens_per_microbatch_per_dp_rank=${layout.micro_batch_size * train.seq_len},
        num_tokens_per_train_step=${train.global_batch_size * train.seq_len},
% if steps:
        steps=${steps},
% endif
        dtype="float32",
        mixed_precision_param="${"float32" if train.precision == "fp32" else "bfloat16"}",
        mixed_precision_reduce="float32",
        disable_cuda_graphs=True,
    )


def norm_config(size, sharding=None):
    return common.RMSNorm.Config(normalized_shape=size, eps=NORM_EPS, param_init=NORM_INIT, sharding_config=sharding)


def attention_config(layer):
% if latent:
    return deepseek.make_mla_attention_config(
        layer_id=layer,
        dim=DIM,
        n_heads=${attention.num_heads},
        q_lora_rank=${latent.query_rank or 0},
        kv_lora_rank=${latent.kv_rank},
        qk_nope_head_dim=${attention.head_dim - latent.rope_dim},
        qk_rope_head_dim=${latent.rope_dim},
        v_head_dim=${latent.value_dim},
        attn_backend=ATTENTION_BACKEND,
        linear_init=LINEAR_INIT,
        norm_init=NORM_INIT,
        depth_init=lambda layer: LINEAR_INIT,
        rope=common.ComplexRoPE.Config(dim=${latent.rope_dim}, max_context_length=SEQ_LEN, theta=ROPE_THETA),
        enable_sp=SEQUENCE_PARALLEL,
    )
% elif gpt_oss:
    return gpt_oss._make_gptoss_attn_config(
        layer_id=layer,
        dim=DIM,
        n_heads=${attention.num_heads},
        n_kv_heads=${attention.num_kv_heads},
        head_dim=${attention.head_dim},
        sliding_window_size=${"WINDOWS[layer]" if windows else None},
        attn_backend=ATTENTION_BACKEND,
        rope=common.CosSinRoPE.Config(dim=${attention.head_dim}, max_context_length=SEQ_LEN, theta=ROPE_THETA),
        enable_sp=SEQUENCE_PARALLEL,
    )
% else:
    inner_attention = config_utils.get_attention_config(ATTENTION_BACKEND)
% if windows:
    if window := WINDOWS[layer]:
% if flex:
        inner_attention = common.SlidingWindowFlexInnerAttention.Config(window_size=window)
% else:
        inner_attention = common.VarlenInnerAttention.Config(window_size=(window - 1, 0))
% endif
% endif
    config = config_utils.make_gqa_config(
        dim=DIM,
        n_heads=${attention.num_heads},
        n_kv_heads=${attention.num_kv_heads},
        head_dim=${attention.head_dim},
        qk_norm=${f"norm_config({attention.head_dim})" if attention.qk_norm == "head" else None},
        inner_attention=inner_attention,
        rope=common.CosSinRoPE.Config(dim=${attention.head_dim}, max_context_length=SEQ_LEN, theta=ROPE_THETA),
        wqkv_param_init=LINEAR_INIT,
        wo_param_init=LINEAR_INIT,
        enable_sp=SEQUENCE_PARALLEL,
    )
% if attention.qkv_bias:
    config.qkv_linear.wqkv.bias = True
% endif
% if attention.output_bias:
    config.wo.bias = True
% endif
    return config
% endif


def feed_forward_config(layer):
% if dense or experts.shared_mlp_size:
    mlp = dict(dim=DIM, w13_param_init=LINEAR_INIT, w2_param_init=LINEAR_INIT, enable_sp=SEQUENCE_PARALLEL)
% endif
% if not experts:
    return config_utils.make_ffn_config(hidden_dim=${model.mlp_size}, **mlp)
% else:
% if dense:
    if layer in DENSE_LAYERS:
        return config_utils.make_ffn_config(hidden_dim=${model.mlp_size}, **mlp)
% endif
    return config_utils.make_moe_config(
        num_experts=${experts.count},
        router=${"deepseek.make_deepseek_v3_router_config" if experts.groups > 1 else "config_utils.make_router_config"}(
            dim=DIM,
            num_experts=${experts.count},
            top_k=${experts.top_k},
% if experts.groups > 1:
            num_expert_groups=${experts.groups},
            num_limited_groups=${experts.top_groups},
% endif
            score_func=common.${"Sigmoid" if latent or experts.top_k == 1 else "Softmax"}.Config(),
            route_norm=${experts.top_k > 1},
            bias=${experts.router_bias},
            gate_param_init=LINEAR_INIT,
        ),
        routed_experts=${"gpt_oss._make_gptoss_experts_config" if gpt_oss else "config_utils.make_routed_experts_config"}(
            dim=DIM,
            hidden_dim=${experts.mlp_size},
            num_experts=${experts.count},
            top_k=${experts.top_k},
% if gpt_oss:
            layer_id=layer,
% else:
            param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), LINEAR_INIT["weight"]),
% endif
            enable_ep=${layout.ep > 1},
        ),
% if experts.shared_mlp_size:
        shared_experts=config_utils.make_shared_expert_ffn_config(hidden_dim=${experts.shared_mlp_size}, **mlp),
% endif
        aux_loss_coeff=1e-3,
        enable_sp=SEQUENCE_PARALLEL,
    )
% endif


def model_config():
% if family == "Qwen3":
    # Qwen3's classes are torchtitan's most general pre-norm decoder: dense or MoE, with or without a query-key norm.
% endif
    norm_sharding = decoder_sharding.norm_sharding_config(enable_sp=SEQUENCE_PARALLEL)
    layers = [
        ${family}TransformerBlock.Config(
            attention_norm=norm_config(DIM, norm_sharding),
            attention=attention_config(layer),
            ffn_norm=norm_config(DIM, norm_sharding),
            feed_forward=feed_forward_config(layer),
        )
        for layer in range(NUM_LAYERS)
    ]
    return ${family}Model.Config(
        max_context_length=SEQ_LEN,
        dim=DIM,
        vocab_size=VOCAB_SIZE,
        enable_weight_tying=${model.tied_embeddings},
        tok_embeddings=common.Embedding.Config(
            num_embeddings=VOCAB_SIZE,
            embedding_dim=DIM,
            param_init={"weight": partial(nn.init.normal_, std=0.02)},
            sharding_config=decoder_sharding.token_embedding_sharding_config(enable_sp=SEQUENCE_PARALLEL),
        ),
        layers=layers,
% if mtp:
        mtp_layers=deepseek._build_mtp_layers(layers[-1], dim=DIM, num_mtp_layers=${mtp}, enable_sp=SEQUENCE_PARALLEL),
% endif
        norm=norm_config(DIM, decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=SEQUENCE_PARALLEL)),
        lm_head=common.Linear.Config(
            in_features=DIM,
            out_features=VOCAB_SIZE,
            param_init=LINEAR_INIT,
            sharding_config=decoder_sharding.lm_head_sharding_config(),
        ),
% if not software.compiled:
        local_compile_regions=${'["loss"]' if fused_loss else "[]"},
% endif
    )


def recipe() -> Trainer.Config:
    model = model_config()
% if fp8:
    linears = ["attention", "shared_experts", "feed_forward.w13", "feed_forward.w2"]
    model = transform.MXFP8LinearConverter.Config(fqns=linears).build().convert(model)
% if experts:
    model = transform.MXFP8GroupedLinearConverter.Config().build().convert(model)
% endif
% endif
% if flex:
    context_parallel = transform.ContextParallelTransform(
        inner_attention_map={
% if latent:
            MLAAttention: cp_mla.AllGatherKVMLAFlexAttention,
% else:
            common.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
            common.SlidingWindowFlexInnerAttention: cp_attention.AllGatherKVSlidingWindowFlexInnerAttention,
% endif
        }
    )
    model = transform.transform_model_config_(model, [context_parallel])
% endif
% if async_tp:
    overlap = transform.AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
    model = transform.transform_model_config_(model, [overlap])
% endif
    loss = ${"MTPLoss" if mtp else "CrossEntropyLoss"}.Config(global_vocab_size=VOCAB_SIZE)
    return Trainer.Config(
        model=model,
        parallelism=parallelism_config(),
        training=training_config(),
        activation_remat=${f"{remat}()" if remat else None},
        loss=${"ChunkedLossWrapper.Config(loss_fn=loss)" if fused_loss else "loss"},
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=LEARNING_RATE)]),
        ),
        hf_assets_path=TOKENIZER_FOLDER,
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS[DATASET]),
            max_num_documents=MAX_DOCUMENTS_PER_MICROBATCH,
        ),
    )
