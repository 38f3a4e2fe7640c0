% if quantizer:
def quantized_linears(model):
    """The layers' matmuls whose matrices are whole blocks on every rank."""
    chosen, left = [], []
    for name, linear, parent, attribute in model.traverse(common.Linear.Config):
        if not name.startswith(("layers.", "mtp_layers.")) or ".router." in name:
            continue
        whole = attribute in ("wq_a", "wkv_a", "eh_proj")
        inputs, outputs = linear.in_features, linear.out_features
        cut, uncut = (inputs, outputs) if attribute in ("wo", "w2", "out_proj") else (outputs, inputs)
        fits = uncut % ${block} == 0 and cut % (${block} if whole else ${block * layout.tp}) == 0
        (chosen if fits else left).append(name)
    if left:
        logger.warning("These stay in bf16: %s", ", ".join(left))
    return chosen


% endif
def transformed(model):
% if dispatch:
    dispatcher = transform.TokenDispatcherTransform(
        dispatcher=token_dispatcher.${dispatch.kind},
        num_max_tokens_per_rank=${dispatch.tokens},
% if dispatch.capacity_factor:
        kwargs={"non_blocking_capacity_factor": ${dispatch.capacity_factor}},
% endif
    )
    model = transform.transform_model_config_(model, [dispatcher])
% endif
% if quantizer:
    model = transform.${quantizer}LinearConverter.Config(fqns=quantized_linears(model)).build().convert(model)
% if model.experts:
    model = transform.${quantizer}GroupedLinearConverter.Config().build().convert(model)
% endif
% endif
% if layout.cp > 1:
    context_parallel = transform.ContextParallelTransform(
        inner_attention_map={
% if model.attention.latent:
            MLAAttention: cp_mla.${"UlyssesMLAAttention" if ulysses else "AllGatherKVMLAFlexAttention"},
% elif ulysses:
            common.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
% else:
            common.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
            common.SlidingWindowFlexInnerAttention: cp_attention.AllGatherKVSlidingWindowFlexInnerAttention,
% endif
% if model.gated_delta:
            cp_gdn.InnerGDN: cp_gdn.ContextParallelInnerGDN,
% endif
        }
    )
    model = transform.transform_model_config_(model, [context_parallel])
% endif
% if async_tp:
    overlap = transform.AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
    model = transform.transform_model_config_(model, [overlap])
% endif
% if stack.lora:
    targets = ${repr(lora_modules).replace("'", '"')}
    lora = transform.LoRATransform(rank=${stack.lora.rank}, alpha=${2.0 * stack.lora.rank}, target_modules=targets)
    model = transform.transform_model_config_(model, [lora])
% endif
    return model
