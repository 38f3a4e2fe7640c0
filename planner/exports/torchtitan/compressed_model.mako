<%
    attention, compressed, experts, router = model.attention, model.attention.compressed, model.experts, numerics.router
    indexer = next((each.indexer for each in model.attentions if each.indexer), None)
    streams, keys = model.hyper_connections, dict(numerics.family_keys)
    model_class = "Model" if model.mtp_layers else "DeepSeekV4Model"
%>\
# The model, as its config states it.
NORM_EPS = ${numerics.norm_epsilon}
INIT_STD = ${numerics.init_std}
SWIGLU_LIMIT = ${numerics.swiglu_limit}
COMPRESS_RATIOS = ${tuple(model.attention_of(layer).compressed.ratio or 1 for layer in model.layers)}
STREAMS = dict(hc_mult=${streams.streams}, dim=DIM, norm_eps=NORM_EPS)
STREAM_EPS = ${float(keys.get("hc_eps", 1e-6))}
LINEAR_INIT = {"weight": partial(nn.init.trunc_normal_, std=INIT_STD)}


class BoundedSwiGLU(common.SwiGLU):
    """The config's clamp, which torchtitan's DeepSeek-V4 leaves out."""

    @dataclass(kw_only=True, slots=True)
    class Config(common.SwiGLU.Config):
        pass

    def _activation_fn(self, gate, up):
        return super()._activation_fn(gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT))


% if model.mtp_layers:
class Model(DeepSeekV4Model):
    """Adds each prediction's labels, which MTPLoss needs and DeepSeekV4Model does not make."""

    @dataclass(kw_only=True, slots=True)
    class Config(DeepSeekV4Model.Config):
        pass

    def preprocess_inputs(self, batch, **kwargs):
        tokens, labels, arguments, loss_arguments = super().preprocess_inputs(batch, **kwargs)
        within = {"positions": arguments["positions"], "padding_mask": arguments.get("padding_mask")}
        later = [
            roll_mtp_sequence(labels, shift=depth + 1, fill_value=IGNORE_INDEX, return_valid_mask=False, **within)
            for depth in range(len(self.mtp_layers))
        ]
        return tokens, (labels, *later), arguments, loss_arguments


% endif
% for function, block in {"rope_config": rope, "compressed_rope_config": compressed_rope}.items():
def ${function}():
    return common.${block.kind}.Config(
        max_context_length=SEQ_LEN,
% for name, value in block.arguments.items():
        ${name}=${repr(value).replace("'", '"')},
% endfor
    )


% endfor
def layer_configs():
    layers = deepseek_v4._build_v4_layers(
        n_layers=NUM_LAYERS,
        n_heads=${attention.num_heads},
        head_dim=${attention.head_dim},
        rope_head_dim=${compressed.rope_dim},
        q_lora_rank=${compressed.query_rank},
        o_lora_rank=${compressed.output_rank},
        n_groups=${compressed.output_groups},
        compress_ratios=COMPRESS_RATIOS,
        window_size=${model.layers[0].window},
        index_n_heads=${indexer.heads if indexer else 0},
        index_head_dim=${indexer.head_dim if indexer else 0},
        index_topk=${indexer.top_k if indexer else 0},
        moe_inter_dim=${experts.mlp_size},
        num_experts=${experts.count},
        num_shared_experts=${experts.shared_mlp_size // experts.mlp_size},
        top_k=${experts.top_k},
        vocab_size=VOCAB_SIZE,
        n_hash_layers=${int(keys.get("num_hash_layers", 0))},
        route_norm=${router.normalize_top_k},
        route_scale=${router.scale},
        load_balance_coeff=None,
        rope=rope_config(),
        rope_compress=compressed_rope_config(),
        sinkhorn_iters=${streams.sinkhorn_iterations},
        hc_eps=STREAM_EPS,
        enable_sp=SEQUENCE_PARALLEL,
        enable_ep=${layout.ep > 1},
        **STREAMS,
    )
    for layer in layers:
        moe = layer.feed_forward
        moe.router.score_func = common.${{"sqrtsoftplus": "SqrtSoftplus"}.get(router.score, router.score.title())}.Config()
        moe.routed_experts.activation_fn = ${"moe.shared_experts.activation_fn = " * bool(experts.shared_mlp_size)}BoundedSwiGLU.Config()
        layer.feed_forward = config_utils.make_moe_config(
            num_experts=moe.num_experts,
            router=moe.router,
            routed_experts=moe.routed_experts,
            shared_experts=moe.shared_experts,
% if router.balancing_bias:
            load_balance_coeff=1e-3,  # how fast the balancing bias moves: torchtitan's default
% endif
% if router.aux_loss_coefficient:
            aux_loss_coeff=${router.aux_loss_coefficient},
            aux_loss_type="${"microbatch_wise" if router.aux_loss_per_sequence else "batch_wise"}",
% endif
            enable_sp=SEQUENCE_PARALLEL,
        )
    return layers


def model_config():
    layers = layer_configs()
    config = ${model_class}.Config(
        max_context_length=SEQ_LEN,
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
        n_layers=NUM_LAYERS,
        compress_ratios=COMPRESS_RATIOS,
% if model.mtp_layers:
        n_mtp_layers=${model.mtp_layers},
        mtp_layers=deepseek_v4._build_mtp_layers(
            layers[-1],
            n_main_layers=NUM_LAYERS,
            num_mtp_layers=${model.mtp_layers},
            hc_eps=STREAM_EPS,
            rope=rope_config(),
            **STREAMS,
        ),
% endif
        hc_head=deepseek_v4.HcHead.Config(
            eps=STREAM_EPS,
            param_init=deepseek_v4._HC_INIT,
            sharding_config=deepseek_v4.hc_head_sharding_config(enable_sp=SEQUENCE_PARALLEL),
            **STREAMS,
        ),
        norm=common.RMSNorm.Config(
            normalized_shape=DIM,
            eps=NORM_EPS,
            param_init={"weight": nn.init.ones_},
            sharding_config=decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=SEQUENCE_PARALLEL),
        ),
        lm_head=common.Linear.Config(
            in_features=DIM, out_features=VOCAB_SIZE, sharding_config=decoder_sharding.lm_head_sharding_config()
        ),
% if not stack.compiled:
        local_compile_regions=${'["loss"]' if stack.style.loss != "plain" else "[]"},
% endif
        **STREAMS,
    )
    for kind in (common.Linear, common.GroupedLinear):
        for _, linear, _, _ in config.traverse(kind.Config):
            linear.param_init = LINEAR_INIT
    return config
