"""torchtitan 0.4's words for a plan. The recipe is written with them, and `meshplan import` reads it back by them."""

from enum import StrEnum

SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
REMAT_CONFIGS = {"none": None, "selective": "DefaultActivationRematConfig", "full": "FullActivationRematConfig"}
DISPATCHERS = {"deepep": "DeepEPTokenDispatcher", "hybridep": "HybridEPTokenDispatcher"}
QUANTIZERS = {"fp8": "MXFP8", "fp4": "NVFP4"}
# For the graph's matrices.
MATRICES = {
    "q_proj": ("wq",),
    "k_proj": ("wk",),
    "v_proj": ("wv",),
    "o_proj": ("wo",),
    "q_a_proj": ("wq_a",),
    "q_b_proj": ("wq_b",),
    "kv_a_proj_with_mqa": ("wkv_a",),
    "kv_b_proj": ("wkv_b",),
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "gate_proj": ("w13",),
    "up_proj": ("w13",),
    "down_proj": ("w2",),
}
FUSED_QKV = dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("wqkv",))
ASSUMED = "PLAN_ASSUMES"  # a recipe's constant, with the job's keys that torchtitan has no setting for


class Parallelism(StrEnum):
    REPLICATE = "data_parallel_replicate_degree"
    SHARD = "data_parallel_shard_degree"
    RESHARD = "fsdp_reshard_after_forward"
    TP = "tensor_parallel_degree"
    SEQUENCE_PARALLEL = "enable_sequence_parallel"
    CP = "context_parallel_degree"
    EP = "expert_parallel_degree"
    PP = "pipeline_parallel_degree"
    SCHEDULE = "pipeline_parallel_schedule"
    MICRO_BATCHES = "num_pp_microbatches"
    CHUNKS = "pipeline_parallel_module_fqns_per_model_part"


class Training(StrEnum):
    SEQ_LEN = "max_context_length"
    MICRO_BATCH_TOKENS = "num_tokens_per_microbatch_per_dp_rank"
    STEP_TOKENS = "num_tokens_per_train_step"
    STEPS = "steps"
    SHARDS_DTYPE = "dtype"
    COMPUTE_DTYPE = "mixed_precision_param"
    REDUCED_DTYPE = "mixed_precision_reduce"
    OFFLOADS = "enable_cpu_offload"
    NO_GRAPHS = "disable_cuda_graphs"
