<%
    adamw = 'AdamW.Config(pattern=".*", lr=LEARNING_RATE' + ', moment_dtype="bfloat16"' * dtypes.narrow_moments + ")"
%>\
% if stack.optimizer.name == "muon":
def muon_config(model):
    """One rank orthogonalises each matrix. A stack of them, as of experts or of gate and up, is dealt out."""
    with torch.device("meta"):
        weights = model.build().named_parameters()
    axes, dtype = ("dp_shard", "dp_shard_cp"), torch.bfloat16
    owned = ComputeLayout(dict.fromkeys(axes, Owned()), compute_dtype=dtype)
    stacked = ComputeLayout(dict.fromkeys(axes, Shard(0)), compute_dtype=dtype)
% if layout.ep > 1:
    experts = ComputeLayout({"edp_shard": Shard(0), "ep": Shard(0)}, {0: ("ep", "edp_shard")}, dtype)
% endif
    layouts, buckets = {}, {}
    for name, weight in weights:
        if weight.requires_grad and weight.ndim > 1 and re.search(MUON_MATRICES, name):
            routed = "routed_experts" in name
            layouts[name] = ${"experts if routed else " if layout.ep > 1 else ""}owned if weight.ndim == 2 else stacked
            buckets.setdefault(".".join(name.split(".")[:2]) + ".experts" * routed, []).append(name)
    return DistMuon.Config(
        pattern="|".join(f"^{re.escape(name)}$" for name in layouts),
        compute_sharding_by_fqn=layouts,
        bucket_configs=[BucketConfig(name=name, patterns=tuple(names)) for name, names in buckets.items()],
        lr=LEARNING_RATE,
        adjust_lr_fn="match_rms_adamw",
    )


def optimizers(model):
% if stack.lora and "lm_head" not in lora_modules:
    return [muon_config(model)]
% else:
    return [muon_config(model), ${adamw}]
% endif
% else:
def optimizers(model):
    return [${adamw}]
% endif
