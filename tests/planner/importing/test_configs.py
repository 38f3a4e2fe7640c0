"""Each tool's config as a job. The expected defaults were read in that tool's source."""

import json

import pytest

from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.planner.importing.imported import IncompleteError
from meshplan.planner.importing.run import import_texts

GIVEN = {"cluster.gpu": "h100"}
EIGHT = {"cluster.num_gpus": 8}
RUN = EIGHT | {"model": "llama-3.1-8b", "train.seq_len": 2048}


def imported(*texts, given=EIGHT):
    """`texts` are names and texts in turn."""
    return import_texts(zip(texts[::2], texts[1::2], strict=True), GIVEN | given)


def assert_has(run, expected):
    """`expected` is `key=value ...`, with keys less their section, and values in JSON or as bare words."""
    values = {key.partition(".")[2] or key: setting.value for key, setting in run.settings.items()}
    wanted = dict(pair.split("=") for pair in expected.split())
    assert {key: json.dumps(values.get(key), separators=",:").replace('"', "") for key in wanted} == wanted


def listed(run):
    return [text.partition(":")[0] for text in run.unmodelled]


TITAN = '[model]\nname = "llama3"\nflavor = "8B"\n'
PIPELINE = (
    TITAN + "[training]\nlocal_batch_size = 16\nglobal_batch_size = 64\n[parallelism]\npipeline_parallel_degree = 4\n"
)
FACTORY = "model_name_or_path: Qwen/Qwen3-8B\ncutoff_len: 4096\nbf16: true\n"
AXOLOTL = "base_model: NousResearch/Meta-Llama-3-8B-Instruct\nsequence_len: 4096\n"
AUTO = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}
NEMO = """
run: {name: gpt3_5b}
trainer: {devices: 8, num_nodes: '${oc.env:NODES,2}', precision: bf16-mixed}
model:
  micro_batch_size: 2
  global_batch_size: ${multiply:${trainer.devices}, 32}
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  encoder_seq_length: 2048
  max_position_embeddings: ${.encoder_seq_length}
  num_layers: 24
  hidden_size: 4096
  num_attention_heads: 32
  activations_checkpoint_granularity: full
  activations_checkpoint_method: block
  activations_checkpoint_num_layers: 3
  tokenizer: {type: GPT2BPETokenizer}
  optim: {name: fused_adam}
"""
AUTOMODEL = """
step_scheduler: {global_batch_size: 64, local_batch_size: 8}
model: {pretrained_model_name_or_path: meta-llama/Llama-3.1-8B, torch_dtype: float32}
packed_sequence: {packed_sequence_size: 0}
dataset: {seq_len: 1024}
distributed:
  dp_size: none
  pp_size: 2
  pipeline: {pp_schedule: interleaved1f1b, pp_microbatch_size: 2, layers_per_stage: 8}
loss_fn: {_target_: nemo_automodel.components.loss.linear_ce.FusedLinearCrossEntropy}
"""
NANOTRON = """
model:
  model_config:
    {hidden_size: 2048, intermediate_size: 8192, num_attention_heads: 16, num_hidden_layers: 12, vocab_size: 49152}
lighteval: {parallelism: {dp: 1, tp: 8}}
optimizer: {zero_stage: 1}
parallelism: {dp: 4, pp: 2, tp: 2}
tokens: {sequence_length: 1024, micro_batch_size: 3, batch_accumulation_per_replica: 5}
"""
PRIMUS = """
modules:
  pre_trainer:
    framework: %s
    model: ${PRIMUS_MODEL:llama3.1_70B}.yaml
    overrides: %s
"""


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "defaults.toml",
            TITAN,
            "model=llama-3.1-8b framework=torchtitan seq_len=2048 micro_batch_size=8 global_batch_size=64 zero=3 "
            "recompute=selective precision=bf16 compiled=false",
        ),
        (
            "hybrid.toml",
            TITAN + 'converters = ["float8"]\n[parallelism]\ndata_parallel_replicate_degree = 2\n'
            'context_parallel_degree = 2\nfsdp_reshard_after_forward = "never"\n[compile]\nenable = true\n'
            '[float8]\nrecipe_name = "rowwise"\n[activation_checkpoint]\nselective_ac_option = "1"',
            "dp=4 cp=2 shard_size=4 zero=2 precision=fp8 fp8_recipe=rowwise compiled=true recompute=full",
        ),
        (
            "of_2024.toml",
            TITAN + "[training]\nbatch_size = 4\ntensor_parallel_degree = 2\ncompile = true\n"
            '[experimental]\npipeline_parallel_degree = 2\npipeline_parallel_split_points = ["layers.14"]',
            "year=2024 tp=2 sequence_parallel=true micro_batch_size=2 global_batch_size=8 stage_layers=[14,18]",
        ),
        ("1f1b.toml", PIPELINE, "stage_layers=[8,9,8,7] micro_batch_size=1 pipeline_micro_batches=16 vpp=1"),
        (
            "zbv.toml",
            PIPELINE + 'pipeline_parallel_schedule = "ZBVZeroBubble"',
            "schedule=zbv vpp=2 stage_layers=[4,5,4,4,4,4,4,3]",
        ),
        (
            "factory_defaults.yaml",
            FACTORY,
            "model=qwen3-8b framework=transformers zero=0 micro_batch_size=8 global_batch_size=64 recompute=full "
            "lora.rank=8 lora.targets=[all] lora.base_dtype=bf16",
        ),
        (
            "factory_full.yaml",
            FACTORY + "finetuning_type: full\npure_bf16: true\ndisable_gradient_checkpointing: true\n"
            "enable_liger_kernel: true\nflash_attn: disabled",
            "lora.rank=null master_weights=false optimizer_state_dtype=bf16 recompute=none fused_loss=true "
            "attention=unfused",
        ),
        (
            "factory_offload.yaml",
            FACTORY + "quantization_bit: 4\nlora_target: q_proj,v_proj\ndeepspeed: ds_z3_offload_config.json",
            "framework=deepspeed zero=3 offload.weights=true lora.base_dtype=nf4 lora.targets=[q_proj,v_proj]",
        ),
        (
            "axolotl_qlora.yaml",
            AXOLOTL + "adapter: qlora\nload_in_4bit: true\nlora_r: 32\nlora_target_linear: true\nbf16: auto\nfp16:\n"
            "optimizer: adamw_bnb_8bit\ngradient_accumulation_steps: 4\nmicro_batch_size: 2\ndeepspeed:\nfsdp:\n"
            "gradient_checkpointing: true\nactivation_offloading: true",
            "model=llama-3.1-8b lora.rank=32 lora.targets=[all] lora.base_dtype=nf4 optimizer_state_dtype=int8 "
            "global_batch_size=64 zero=0 precision=bf16 offload.activations=true master_weights=true",
        ),
        (
            "axolotl_fsdp1.yaml",
            AXOLOTL + "lora_r: 8\nfsdp_version: 1\nfsdp: [full_shard, auto_wrap]\n"
            "fsdp_config: {fsdp_offload_params: true, fsdp_sharding_strategy: SHARD_GRAD_OP}",
            "zero=2 offload.optimizer=true master_weights=true lora.rank=null recompute=none",
        ),
        (
            "trainer.json",
            '{"model_name_or_path": "gpt2", "block_size": 1024, "deepspeed": {"zero_optimization": {"stage": 1}}}',
            "framework=deepspeed zero=1 precision=fp32 micro_batch_size=8 recompute=none dp_overlap=false",
        ),
        (
            "automodel.yaml",
            AUTOMODEL,
            "framework=torchtitan seq_len=1024 dp=4 micro_batch_size=2 pipeline_micro_batches=4 vpp=2 "
            "stage_layers=[8,8,8,8] fused_loss=true master_weights=null",
        ),
        (
            "primus.yaml",
            PRIMUS
            % ("megatron", "{seq_length: 4096, global_batch_size: 16, tensor_model_parallel_size: 8, fp8: hybrid}"),
            "model=llama-3.1-70b framework=megatron tp=8 sequence_parallel=true zero=1 precision=fp8",
        ),
        (
            "primus_titan.yaml",
            PRIMUS % ("torchtitan", "{training: {local_batch_size: 3}, activation_checkpoint: {mode: full}}"),
            "model=llama-3.1-70b framework=torchtitan global_batch_size=24 recompute=full",
        ),
    ],
    ids=lambda value: value if value.endswith((".toml", ".yaml", ".json")) else "",
)
def test_a_config_gives_what_its_tool_would_run(name, text, expected):
    run = imported(name, text)
    assert_has(run, expected)
    run.load()


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        **{"Llama-2-13b-chat-hf": 13.02, "Llama-2-70b": 68.98, "Llama-3.2-3B": 3.21, "Qwen2.5-0.5B": 0.494},
        **{"Qwen2.5-1.5B": 1.544, "Qwen2.5-14B": 14.77, "Qwen2.5-32B": 32.76, "Qwen2-72B-Instruct": 72.71},
        **{"Qwen3-1.7B-Base": 1.72, "Qwen3-14B": 14.77, "Qwen3-32B": 32.76, "DeepSeek-V2": 235.7},
    }.items(),
)
def test_a_checkpoint_that_is_not_here_has_the_published_size_of_its_name(name, billions):
    model = imported("f.yaml", FACTORY.replace("Qwen/Qwen3-8B", f"/models/{name}/")).load().model
    assert parameter_counts(model).total / 1e9 == pytest.approx(billions, rel=0.002)


def test_nemo_s_references_are_followed_and_its_own_defaults_hold():
    run = imported("nemo.yaml", NEMO, given={})
    assert_has(
        run, "num_gpus=16 global_batch_size=256 dp=4 zero=0 recompute=none recompute_layers=[3,3] precision=bf16"
    )
    model = run.load().model
    assert (model.vocab_size, model.tied_embeddings, model.gated_mlp, model.learned_positions) == (
        50257,
        True,
        False,
        2048,
    )
    assert any("$NODES" in note for note in run.notes)


def test_nanotron_s_layout_is_the_training_one():
    run = imported("n.yaml", NANOTRON, given={})
    assert_has(run, "num_gpus=16 tp=2 global_batch_size=60 schedule=gpipe sequence_parallel=false zero=1")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2, "fp16": {"enabled": True}}, "micro_batch_size=4"),
        ({"train_micro_batch_size_per_gpu": 3}, "global_batch_size=24 zero=0 precision=fp32"),
        ({"train_batch_size": 8, "zero_optimization": {"stage": 3}}, "dp_overlap=true micro_batch_size=1"),
        ({"train_batch_size": 8, "zero_optimization": {"stage": 2, "cpu_offload": True}}, "offload.optimizer=true"),
        (
            {"train_batch_size": 8, "zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "offload.weights=null dp_overlap=false",
        ),
    ],
)
def test_deepspeed_works_out_what_is_absent(config, expected):
    assert_has(imported("ds.json", json.dumps(config), given=RUN), expected)


def test_deepspeed_s_json_may_have_comments_and_stray_commas():
    text = '{\n "train_batch_size": 8, // all\n "zero_optimization": {"stage": 2,},\n}'
    assert_has(imported("ds.json", text, given=RUN), "zero=2")


def test_auto_is_the_trainer_s_and_is_asked_for_without_one():
    engine = json.dumps(AUTO | {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}})
    with pytest.raises(IncompleteError, match="missing --global-batch-size"):
        imported("ds.json", engine, given=RUN)
    with pytest.raises(IncompleteError) as raised:
        imported("ds.json", engine, "sft.yaml", FACTORY, given={})
    assert list(raised.value.missing) == ["cluster.num_gpus"]
    for arguments in (FACTORY, FACTORY + "deepspeed: elsewhere/config.json"):
        run = imported("ds.json", engine, "sft.yaml", arguments)
        assert_has(run, "framework=deepspeed zero=2 micro_batch_size=8 global_batch_size=64 recompute=full")
        assert listed(run) == ["zero_optimization.reduce_bucket_size"]
        assert not any("was taken as" in note for note in run.notes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: MULTI_GPU\nmixed_precision: 'no'", "zero=0 precision=bf16"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", "zero=3 shard_size=8"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}", "zero=2"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {offload_optimizer_device: cpu}",
            "zero=2 offload.optimizer=true",
        ),
    ],
)
def test_accelerate_s_config_joins_the_trainer_s_arguments(text, expected):
    run = imported("a.yaml", f"{text}\nnum_processes: 16", "sft.yaml", FACTORY, given={})
    assert_has(run, f"{expected} num_gpus=16 global_batch_size=128")


def test_what_is_not_priced_is_listed_even_if_its_key_is_new():
    run = imported("a.yaml", AXOLOTL + "tiled_mlp: true\nnovel_offload: 3\nlayer_offloading: false\neval_flash: true")
    assert listed(run) == ["tiled_mlp", "novel_offload"]
    assert listed(imported("t.toml", TITAN)) == ["activation_checkpoint.selective_ac_option"]


def test_each_setting_knows_its_key_in_the_user_s_tool_even_when_absent():
    def sources(*texts):
        settings = imported(*texts).settings
        return [settings[f"layout.{name}"].source for name in ("micro_batch_size", "recompute", "tp")]

    assert sources("t.toml", TITAN) == [
        "training.local_batch_size",
        "activation_checkpoint.mode",
        "parallelism.tensor_parallel_degree",
    ]
    assert sources("f.yaml", FACTORY)[:2] == ["per_device_train_batch_size", "disable_gradient_checkpointing"]
    assert sources("a.yaml", AXOLOTL) == ["micro_batch_size", "gradient_checkpointing", "tensor_parallel_size"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.toml", TITAN + '[training]\nseq_len = "long"', r"t.toml: training.seq_len: expected a number"),
        (
            "t.toml",
            TITAN + '[activation_checkpoint]\nmode = "most"',
            "activation_checkpoint.mode: 'most' is not one of",
        ),
        ("t.toml", PIPELINE + "pipeline_parallel_microbatch_size = 5", "does not divide the local batch"),
        ("t.toml", TITAN.replace("8B", "9B"), "--model.*shape of llama3 9B"),
        ("f.yaml", FACTORY + "deepspeed: ds.json", "--zero.*ds.json, which is not here"),
        ("f.yaml", FACTORY.replace("Qwen/Qwen3-8B", "/models/ours"), "--model.*config.json is not here"),
        ("f.yaml", FACTORY.replace("4096", "${LENGTH}"), r"--seq-len.*\$LENGTH"),
        ("f.yaml", FACTORY.replace("4096", "${cutoff_len}"), "--seq-len"),
        ("o.yaml", "services: {web: {image: x}}", "neither a job nor a config.*services"),
    ],
)
def test_a_fault_is_named_with_its_file_and_key(name, text, message):
    with pytest.raises(InputError, match=message):
        imported(name, text)


RECIPE = """
import os
from torchtitan.config.configs import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.qwen3 import build_model_config
from torchtitan.trainer import Trainer

open(%r, "w").close()

def qwen3_8b(seq_len=4096):
    model = build_model_config("8B", seq_len=seq_len)
    training = TrainingConfig(
        max_context_length=model.max_context_length,
        num_tokens_per_microbatch_per_dp_rank=2 * model.max_context_length,
    )
    return Trainer.Config(model=model, training=training, parallelism=ParallelismConfig())

def qwen3_8b_long():
    config = qwen3_8b(seq_len=2**15)
    config.parallelism.context_parallel_degree = int(os.environ.get("CP", "4"))
    config.activation_remat = None
    return config
"""


def test_a_recipe_is_followed_and_never_run(tmp_path):
    recipe = RECIPE % str(tmp_path / "ran")
    run = imported("mine.py", recipe)
    assert_has(run, "model=qwen3-8b seq_len=4096 micro_batch_size=2 recompute=selective cuda_graphs=full")
    assert any("qwen3_8b_long" in note for note in run.notes)
    script = "CP=2 torchrun --nproc_per_node 8 -m torchtitan.train --module mine --config qwen3_8b_long"
    assert_has(imported("mine.py", recipe, "run.sh", script), "seq_len=32768 cp=2 dp=4 recompute=none")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        "if torch.cuda.device_count() > 8:\n        config.parallelism.context_parallel_degree = 8",
        "config.parallelism.context_parallel_degree = sum(sizes)",
        "config.parallelism.context_parallel_degree = 9 ** 9 ** 9 ** 9",
    ],
)
def test_what_only_running_a_recipe_would_tell_is_asked_for(line):
    recipe = (RECIPE % "x").replace("qwen3_8b_long", "recipe").replace("config.activation_remat = None", line)
    with pytest.raises(IncompleteError, match="missing --cp"):
        imported("mine.py", recipe)


def test_a_recipe_that_never_ends_is_refused():
    with pytest.raises(InputError, match="past the limit"):
        imported("r.py", "import torchtitan\ndef recipe():\n    return [" + "recipe(), " * 9 + "]")


def test_a_trainer_script_s_own_arguments_are_read():
    script = """
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer
def main():
    model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-4B", dtype=torch.bfloat16)
    SFTTrainer(model=model, args=SFTConfig(per_device_train_batch_size=2)).train()
"""
    assert_has(imported("sft.py", script), "model=qwen3-4b seq_len=1024 recompute=full master_weights=false")


SWIFT = "NPROC_PER_NODE=4 swift sft --model Qwen/Qwen3-8B --max_length 2048 "


@pytest.mark.parametrize(
    ("script", "files", "expected"),
    [
        (SWIFT, (), "num_gpus=4 global_batch_size=16 micro_batch_size=1 lora.rank=8 recompute=full precision=bf16"),
        (
            SWIFT + '$MORE --train_type full --gradient_checkpointing false "$@"',
            (),
            "master_weights=false recompute=none",
        ),
        (
            SWIFT + "--tuner_type full --deepspeed zero2_offload",
            (),
            "zero=2 offload.optimizer=true master_weights=true",
        ),
        (
            "NPROC_PER_NODE=8 megatron sft --load Qwen3-30B-A3B-mcore --max_length 4096 --expert_model_parallel_size 8",
            (),
            "framework=megatron model=qwen3-30b-a3b ep=8 global_batch_size=16 recompute=selective zero=1",
        ),
        (
            "NGPU=8 CONFIG_FILE=configs/t.toml ./run_train.sh --training.local-batch-size=2 --compile.enable",
            ("t.toml", TITAN + "[training]\nlocal_batch_size = 1"),
            "num_gpus=8 micro_batch_size=2 compiled=true",
        ),
        (
            "NPROC_PER_NODE=2 llamafactory-cli train f.yaml cutoff_len=512 finetuning_type=full",
            ("f.yaml", FACTORY),
            "seq_len=512 lora.rank=null global_batch_size=16",
        ),
        (
            "accelerate launch --config_file a.yaml --num_processes 4 -m axolotl.cli.train x.yml --micro-batch-size 3",
            ("x.yml", AXOLOTL, "a.yaml", "distributed_type: FSDP\nnum_processes: 8"),
            "num_gpus=4 zero=3 global_batch_size=12",
        ),
        (
            "torchrun --nproc_per_node=4 train.py --model_name_or_path /hf/Llama-2-7b-hf --model_max_length 512 "
            '--bf16 True --per_device_train_batch_size 4 --fsdp "shard_grad_op auto_wrap offload"',
            (),
            "model=llama-2-7b zero=2 offload.weights=true precision=bf16 global_batch_size=16",
        ),
        (
            "python gpt.py --config-path=conf --config-name=nemo trainer.num_nodes=4 ++model.micro_batch_size=1",
            ("nemo.yaml", NEMO),
            "num_gpus=32 micro_batch_size=1",
        ),
        ("torchrun --nnodes 2 --nproc_per_node 8 run_train.py --config-file n.yaml", ("n.yaml", NANOTRON), "dp=4"),
        (
            "N=4\npython3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen3-8B trainer.nnodes=2 "
            "+actor_rollout_ref.rollout.n=$N actor_rollout_ref.rollout.tensor_model_parallel_size=2",
            (),
            "num_gpus=16 seq_len=1024 global_batch_size=1024 tp=null recompute=full",
        ),
    ],
    ids=range(11),
)
def test_a_command_s_flags_win_over_its_config(script, files, expected):
    assert_has(imported("run.sh", script, *files, given={}), expected)
