<%
    latent, experts, mtp = model.attention.latent, model.experts, model.mtp_layers
    v4 = family == "DeepSeekV4"
    muon, offloads = stack.optimizer.name == "muon", stack.offload.optimizer == stack.offload.weights == 1
    transforms = layout.cp > 1 or async_tp or quantizer or dispatch or stack.lora
    grouped = experts and experts.top_groups < experts.groups
%>\
"""A torchtitan 0.4 recipe, written by meshplan.

% for note in notes:
${note}
% endfor
"""

import logging
import os
% if muon:
import re
% endif
import time
from dataclasses import dataclass
from functools import partial

import grain.python as grain
import numpy as np
% if muon or dtypes.frozen:
import torch
% endif
from torch import nn
% if muon:
from torch.distributed.tensor import Shard
% endif
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.dataset import SingleDatasetConfig, TextSequence
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import DATASETS, TextProcessor
% if loss_chunks or not mtp:
from torchtitan.components.loss import ${", ".join(["ChunkedLossWrapper"] * bool(loss_chunks) + ["CrossEntropyLoss"] * (not mtp))}
% endif
% if v4 and mtp:
from torchtitan.components.loss import IGNORE_INDEX
% endif
% if muon and stack.lora and "lm_head" not in lora_modules:
from torchtitan.components.optim import DistMuon, Optim, OptimizersContainer
% else:
from torchtitan.components.optim import AdamW, ${"DistMuon, " * muon}Optim, OptimizersContainer
% endif
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer
% if transforms:
from torchtitan.config import transform
% endif
from torchtitan.config.configs import ${"DebugConfig, " * offloads}TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
% if remat:
from torchtitan.distributed.activation_remat import ${remat}
% endif
% if layout.cp > 1 and not ulysses:
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
% endif
% if muon:
from torchtitan.distributed.flex_shard import BucketConfig, ComputeLayout, Owned
% endif
from torchtitan.models import common
from torchtitan.models.common import config_utils, decoder_sharding
% if layout.cp > 1 and latent:
from torchtitan.models.common.attention import MLAAttention, cp_mla
% elif layout.cp > 1:
from torchtitan.models.common.attention import cp_attention${", cp_gdn" * bool(model.gated_delta)}
% endif
% if dispatch:
from torchtitan.models.common.moe import token_dispatcher
% endif
% if v4:
from torchtitan.models.deepseek_v4 import flavors as deepseek_v4
% elif latent or grouped or mtp:
from torchtitan.models.deepseek_v3 import flavors as deepseek
% endif
% if family == "GptOss":
from torchtitan.models.gpt_oss import flavors as gpt_oss
% endif
% if family == "Qwen35" or (experts and experts.shared_gate):
from torchtitan.models.qwen3_5 import flavors as qwen3_5
% endif
from torchtitan.models.${package}.model import ${family}Model${"" if v4 else f", {family}TransformerBlock"}
% if mtp and not (latent or v4):
from torchtitan.models.deepseek_v3.model import DeepSeekV3Model
% endif
% if mtp:
from torchtitan.models.deepseek_v3.mtp import MTPLoss${", roll_mtp_sequence" * v4}
% endif
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

# Yours to set, here or in the environment: the plan does not depend on these.
DATA_PATH = os.environ.get("DATA_PATH", "")  # a glob of JSONL files, or a key of DATASETS. Empty: mock data
TOKENIZER = os.environ.get("TOKENIZER", "")  # a folder with a Hugging Face tokenizer
LEARNING_RATE = float(os.environ.get("LEARNING_RATE") or ${learning_rate})
TRAIN_STEPS = os.environ.get("TRAIN_STEPS", "")  # empty: as in training_config()

# The plan.
SEQ_LEN = ${train.seq_len}
DIM = ${model.hidden_size}
VOCAB_SIZE = ${model.vocab_size}
NUM_LAYERS = ${model.num_layers}
SEQUENCE_PARALLEL = ${layout.sequence_parallel}
% if not v4:
ATTENTION_BACKEND = "${"flex" if flex else "varlen"}"
% endif
MAX_DOCUMENTS_PER_MICROBATCH = ${most_documents}
% if muon:
MUON_MATRICES = r"layers\.(?!.*(conv|attn_sink)).*\.weight$"
% endif

# Not used in training. `meshplan import` reads from it what the settings below do not say.
${assumed}

logger = logging.getLogger(__name__)


def parallelism_config() -> ParallelismConfig:
    return ParallelismConfig(
        ${Parallelism.REPLICATE}=${replicate},
        ${Parallelism.SHARD}=${shard},
        ${Parallelism.RESHARD}="${reshard}",
        fsdp_defer_gradient_reduction=False,
        ${Parallelism.TP}=${layout.tp},
        ${Parallelism.SEQUENCE_PARALLEL}=${layout.sequence_parallel},
        ${Parallelism.CP}=${layout.cp},
% if layout.cp > 1:
        context_parallel_load_balancer=${"None" if ulysses else "HeadTailCPLoadBalancer.Config()"},
% endif
        ${Parallelism.EP}=${layout.ep},
        ${Parallelism.PP}=${layout.pp},
% if layout.pp > 1:
        ${Parallelism.SCHEDULE}="${schedule}",
        ${Parallelism.MICRO_BATCHES}=${micro_batches},
        ${Parallelism.CHUNKS}=[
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
        ${Training.SEQ_LEN}=${train.seq_len},
        ${Training.MICRO_BATCH_TOKENS}=${layout.micro_batch_size * train.seq_len},
        ${Training.STEP_TOKENS}=${train.global_batch_size * train.seq_len},
% if steps:
        ${Training.STEPS}=${steps},
% endif
        ${Training.SHARDS_DTYPE}="${dtypes.shards}",
        ${Training.COMPUTE_DTYPE}="${dtypes.compute}",
        ${Training.REDUCED_DTYPE}="${dtypes.reduce}",
% if offloads:
        ${Training.OFFLOADS}=True,
% endif
        ${Training.NO_GRAPHS}=${not graphs},
    )


% if v4:
<%include file="compressed_model.mako"/>
% else:
<%include file="model.mako" args="grouped=grouped"/>
% endif

% if transforms:
<%include file="transforms.mako"/>

% endif
<%include file="optimizer.mako"/>

<%include file="data.mako"/>

class StepLog(MetricsProcessor):
    """Adds each step's time and this rank's peak memory to torchtitan's line, which has only rates."""

    @dataclass(kw_only=True, slots=True)
    class Config(MetricsProcessor.Config):
        pass

    def log(self, step, *args, **kwargs):
        seconds = (time.perf_counter() - self.time_last_log) / (step - self.step_last_log)
        peak = self.device_memory_monitor.get_peak_stats()
        super().log(step, *args, **kwargs)
        line = "rank %s step %d: step_time_s %.4f peak_allocated_gib %.3f peak_reserved_gib %.3f"
        logger.info(line, os.environ["RANK"], step, seconds, peak.max_active_gib, peak.max_reserved_gib)


def recipe() -> Trainer.Config:
    model = ${"transformed(model_config())" if transforms else "model_config()"}
    loss = ${"MTPLoss" if mtp else "CrossEntropyLoss"}.Config(global_vocab_size=VOCAB_SIZE)
    training = training_config()
    training.steps = int(TRAIN_STEPS or training.steps)
    tokenizer, dataset = data_configs()
    return Trainer.Config(
        model=model,
        parallelism=parallelism_config(),
        training=training,
        activation_remat=${f"{remat}()" if remat else None},
        loss=${f"ChunkedLossWrapper.Config(loss_fn=loss, num_chunks={loss_chunks})" if loss_chunks else "loss"},
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=optimizers(model))),
% if offloads:
        debug=DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"]),  # the host initialises each shard
% endif
        metrics=StepLog.Config(log_freq=1, disable_color_printing=True),
        hf_assets_path=TOKENIZER or ".",
        tokenizer=tokenizer,
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=dataset),
            max_num_documents=MAX_DOCUMENTS_PER_MICROBATCH,
% if mtp:
            num_mtp_layers=${mtp},
% endif
        ),
    )
