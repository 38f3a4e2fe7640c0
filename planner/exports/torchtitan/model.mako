<%page args="grouped"/>\
<%
    attention, latent, experts, router = model.attention, model.attention.latent, model.experts, numerics.router
    gpt_oss = family == "GptOss"
    qwen35, delta = family == "Qwen35", model.gated_delta
    unrotated = list(numerics.layers_without_rope) if not (latent or gpt_oss) else []
    borrows_mtp = model.mtp_layers and not latent
    model_class = "Model" if borrows_mtp or dtypes.frozen else f"{family}Model"
    parent = "DeepSeekV3Model" if borrows_mtp else f"{family}Model"
    predicting = model.mtp_layer if model.mtp_layer in model.layers else model.layers[-1]
    like_mtp = -1 - model.layers[::-1].index(predicting)
    windows = any(layer.window for layer in model.layers)
    dense = not all(layer.moe for layer in model.layers)
    scaled_rope = abs(rope.gain - 1) > 1e-9
%>\
# The model, as its config states it.
NORM_EPS = ${numerics.norm_epsilon}
INIT_STD = ${numerics.init_std}
% if experts and dense:
DENSE_LAYERS = ${[index for index, layer in enumerate(model.layers) if not layer.moe]}
% endif
% if windows:
WINDOWS = ${[layer.window for layer in model.layers]}
% endif
% if delta:
DELTA_LAYERS = ${[index for index, layer in enumerate(model.layers) if layer.mixer == "gated_delta"]}
% endif
% if unrotated:
LAYERS_WITHOUT_ROPE = ${unrotated}
% endif
LINEAR_INIT = {"weight": partial(nn.init.trunc_normal_, std=INIT_STD), "bias": nn.init.zeros_}
NORM_INIT = {"weight": nn.init.${"zeros_" if qwen35 else "ones_"}}


% if scaled_rope:
class ScaledRoPE(common.${rope.kind}):
    """YaRN's factor on cos and sin, which torchtitan's attention leaves out."""

    @dataclass(kw_only=True, slots=True)
    class Config(common.${rope.kind}.Config):
        pass

    def _precompute_cache(self):
        return super()._precompute_cache() * ${rope.gain}


% endif
% if model_class == "Model":
class Model(${parent}):
% if borrows_mtp:
    """Only DeepSeek-V3's decoder has multi-token prediction, so it runs this model's layers."""

    state_dict_adapter_cls = ${"vision_encoder = " * qwen35}None

% endif
    @dataclass(kw_only=True, slots=True)
    class Config(${parent}.Config):
% if borrows_mtp:
        get_nparams_and_flops = ${family}Model.Config.get_nparams_and_flops
% else:
        pass
% endif
% if dtypes.frozen:

    def __init__(self, config):
        """torchtitan has one dtype for all weights. The frozen base has its own here."""
        super().__init__(config)
        for weight in self.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.to(torch.${dtypes.frozen})
% endif


% endif
def rope_config():
    return ${"ScaledRoPE" if scaled_rope else f"common.{rope.kind}"}.Config(
        max_context_length=SEQ_LEN,
% for name, value in rope.arguments.items():
        ${name}=${repr(value).replace("'", '"')},
% endfor
    )


def norm_config(size, sharding=None):
% if qwen35:
    return qwen3_5.OffsetRMSNorm.Config(dim=size, eps=NORM_EPS, param_init=NORM_INIT, sharding_config=sharding)
% else:
    return common.RMSNorm.Config(normalized_shape=size, eps=NORM_EPS, param_init=NORM_INIT, sharding_config=sharding)
% endif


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
        mscale=${rope.latent_mscale},
        attn_backend=ATTENTION_BACKEND,
        linear_init=LINEAR_INIT,
        norm_init=NORM_INIT,
        depth_init=lambda layer: LINEAR_INIT,
        rope=rope_config(),
        enable_sp=SEQUENCE_PARALLEL,
    )
% elif qwen35:
% if delta:
    if layer in DELTA_LAYERS:
        config = qwen3_5._qwen35_deltanet_config(
            dim=DIM,
            n_key_heads=${delta.key_heads},
            n_value_heads=${delta.value_heads},
            key_head_dim=${delta.key_dim},
            value_head_dim=${delta.value_dim},
            conv_kernel_size=${delta.conv_kernel},
            layer_id=layer,
            enable_sp=SEQUENCE_PARALLEL,
        )
        config.norm.eps = NORM_EPS
        return with_linear_init(config)
% endif
    config = qwen3_5._qwen35_attention_config(
        dim=DIM,
        n_heads=${attention.num_heads},
        n_kv_heads=${attention.num_kv_heads},
        head_dim=${attention.head_dim},
        rotary_dim=${rope.arguments["dim"]},
        rope=rope_config(),
        attn_backend=ATTENTION_BACKEND,
        layer_id=layer,
        enable_sp=SEQUENCE_PARALLEL,
    )
    config.q_norm.eps = config.k_norm.eps = NORM_EPS
    return with_linear_init(config)


def with_linear_init(config):
    for _, linear, _, _ in config.traverse(common.Linear.Config):
        linear.param_init = LINEAR_INIT
    return config
% elif gpt_oss:
    config = gpt_oss._make_gptoss_attn_config(
        layer_id=layer,
        dim=DIM,
        n_heads=${attention.num_heads},
        n_kv_heads=${attention.num_kv_heads},
        head_dim=${attention.head_dim},
        sliding_window_size=${"WINDOWS[layer]" if windows else None},
        attn_backend=ATTENTION_BACKEND,
        rope=rope_config(),
        enable_sp=SEQUENCE_PARALLEL,
    )
    config.qkv_linear.wqkv.param_init = config.wo.param_init = LINEAR_INIT
    config.param_init = {"sinks": LINEAR_INIT["weight"]}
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
        rope=${"None if layer in LAYERS_WITHOUT_ROPE else " * bool(unrotated)}rope_config(),
        wqkv_param_init=LINEAR_INIT,
        wo_param_init=LINEAR_INIT,
        enable_sp=SEQUENCE_PARALLEL,
    )
% endif
% if not (latent or qwen35):
    config.qkv_linear.wqkv.bias = ${attention.qkv_bias}
    config.wo.bias = ${attention.output_bias}
    return config
% endif


def feed_forward_config(layer):
% if dense or (experts.shared_mlp_size and not experts.shared_gate):
    mlp = dict(dim=DIM, w13_param_init=LINEAR_INIT, w2_param_init=LINEAR_INIT, enable_sp=SEQUENCE_PARALLEL)
% endif
% if not experts:
    return config_utils.make_ffn_config(hidden_dim=${model.mlp_size}, **mlp)
% else:
% if dense:
    if layer in DENSE_LAYERS:
        return config_utils.make_ffn_config(hidden_dim=${model.mlp_size}, **mlp)
% endif
    router = ${"deepseek.make_deepseek_v3_router_config" if grouped else "config_utils.make_router_config"}(
        dim=DIM,
        num_experts=${experts.count},
        top_k=${experts.top_k},
% if grouped:
        num_expert_groups=${experts.groups},
        num_limited_groups=${experts.top_groups},
% endif
        score_func=common.${router.score.title()}.Config(),
## A softmax of the chosen logits is the whole softmax, normalised over the chosen ones.
        route_norm=${router.normalize_top_k or (router.score == "softmax" and not router.score_before_top_k)},
        route_scale=${router.scale},
        bias=${router_bias},
        gate_param_init=LINEAR_INIT,
    )
    routed = ${"gpt_oss._make_gptoss_experts_config" if gpt_oss else "config_utils.make_routed_experts_config"}(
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
    )
% if gpt_oss:
    routed.w13.param_init = routed.w2.param_init = LINEAR_INIT
% if numerics.swiglu_alpha:
    routed.activation_fn.swiglu_alpha = ${numerics.swiglu_alpha}
% endif
% if numerics.swiglu_limit:
    routed.activation_fn.swiglu_limit = ${numerics.swiglu_limit}
% endif
% endif
% if experts.shared_mlp_size and experts.shared_gate:
    shared = qwen3_5._shared_experts_config(
        dim=DIM, hidden_dim=${experts.shared_mlp_size}, layer_id=layer, enable_sp=SEQUENCE_PARALLEL
    )
    shared.w13.param_init = shared.w2.param_init = shared.gate.param_init = LINEAR_INIT
% elif experts.shared_mlp_size:
    shared = config_utils.make_shared_expert_ffn_config(hidden_dim=${experts.shared_mlp_size}, **mlp)
% endif
    return config_utils.make_moe_config(
        num_experts=${experts.count},
        router=router,
        routed_experts=routed,
% if experts.shared_mlp_size:
        shared_experts=shared,
% endif
% if router.balancing_bias:
        load_balance_coeff=1e-3,  # how fast the balancing bias moves: torchtitan's default, since no config states it
% endif
% if router.aux_loss_coefficient:
        aux_loss_coeff=${router.aux_loss_coefficient},
        aux_loss_type="${"microbatch_wise" if router.aux_loss_per_sequence else "batch_wise"}",
% endif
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
% if model.mtp_layers:
    mtp_layers = deepseek._build_mtp_layers(
        layers[${like_mtp}], dim=DIM, num_mtp_layers=${model.mtp_layers}, enable_sp=SEQUENCE_PARALLEL
    )
    for block in mtp_layers:
        for name in ("enorm", "hnorm", "mtp_norm"):
            setattr(block, name, norm_config(DIM, getattr(block, name).sharding_config))
        block.eh_proj.param_init = LINEAR_INIT
% endif
    return ${model_class}.Config(
        max_context_length=SEQ_LEN,
        dim=DIM,
        vocab_size=VOCAB_SIZE,
        enable_weight_tying=${model.tied_embeddings},
        tok_embeddings=common.Embedding.Config(
            num_embeddings=VOCAB_SIZE,
            embedding_dim=DIM,
            padding_idx=${numerics.padding_token},
            param_init={"weight": partial(nn.init.normal_, std=INIT_STD)},
            sharding_config=decoder_sharding.token_embedding_sharding_config(enable_sp=SEQUENCE_PARALLEL),
        ),
        layers=layers,
% if model.mtp_layers:
        mtp_layers=mtp_layers,
% endif
        norm=norm_config(DIM, decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=SEQUENCE_PARALLEL)),
        lm_head=common.Linear.Config(
            in_features=DIM,
            out_features=VOCAB_SIZE,
            param_init=LINEAR_INIT,
            sharding_config=decoder_sharding.lm_head_sharding_config(),
        ),
% if not stack.compiled:
        local_compile_regions=${'["loss"]' if stack.style.loss != "plain" else "[]"},
% elif borrows_mtp:
        local_compile_regions=${family}Model.Config.__dataclass_fields__["local_compile_regions"].default_factory(),
% endif
    )
