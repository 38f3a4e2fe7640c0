"""Each tool's edits are made to the letter in its own files, which must then give the promised estimate."""

import json
import re
import shlex

import pytest
import yaml

import meshplan
from meshplan.planner.checking.run import check_job
from meshplan.planner.importing.run import import_texts

GIVEN = {"cluster.gpu": "h100", "cluster.num_gpus": 4, "search.refine": False}
SHAPE = "--num-layers 8 --hidden-size 4096 --num-attention-heads 32 --vocab-size 128000 --bf16 --seq-length 4096"
MEGATRON = {"tensor_model_parallel_size": 1, "use_distributed_optimizer": True, "bf16": True}
FSDP = {"distributed_type": "FSDP", "fsdp_config.fsdp_version": 2, "fsdp_config.fsdp_reshard_after_forward": True}
TRAINER = (
    "train.py --model_name_or_path Qwen/Qwen3-4B --max_length 4096 --bf16 true --per_device_train_batch_size MICRO"
)
SWIFT = "--model Qwen/Qwen3-4B --train_type full --max_length 4096"
# A script is its text, and a config its dotted keys. MICRO is the micro-batch, and STEPS the accumulation.
RUNS = {
    "accelerate": {
        "run.sh": f"accelerate launch --config_file a.yaml {TRAINER} --gradient_accumulation_steps STEPS",
        "a.yaml": FSDP,
    },
    "DeepSpeed": {
        "run.sh": f"deepspeed {TRAINER} --gradient_accumulation_steps STEPS --deepspeed ds.json",
        "ds.json": {"zero_optimization.stage": 3, "train_batch_size": "auto"},
    },
    "DeepSpeed alone": {
        "ds.json": {"zero_optimization.stage": 2, "bf16.enabled": True, "train_batch_size": 64}
        | {"train_micro_batch_size_per_gpu": "MICRO"},
        "run.sh": "python train.py --model_name_or_path Qwen/Qwen3-4B --max_length 4096 --deepspeed ds.json",
    },
    "ms-swift": {
        "run.sh": f"swift sft {SWIFT} --deepspeed zero2 --gradient_checkpointing false "
        "--per_device_train_batch_size MICRO --gradient_accumulation_steps STEPS"
    },
    "ms-swift on Megatron": {"run.sh": f"megatron sft {SWIFT} --micro_batch_size MICRO --global_batch_size 64"},
    "axolotl": {
        "a.yaml": {"base_model": "Qwen/Qwen3-4B", "sequence_len": 4096, "micro_batch_size": "MICRO"}
        | {"gradient_accumulation_steps": "STEPS", "fsdp_version": 2, "fsdp_config.reshard_after_forward": True}
    },
    "LLaMA-Factory": {
        "a.yaml": {"model_name_or_path": "Qwen/Qwen3-4B", "finetuning_type": "full", "cutoff_len": 8192, "bf16": True}
        | {"per_device_train_batch_size": "MICRO", "gradient_accumulation_steps": "STEPS", "deepspeed": "ds.json"},
        "ds.json": {"zero_optimization.stage": 3},
    },
    "LLaMA-Factory v1": {
        "a.yaml": {"model": "Qwen/Qwen3-4B", "train_dataset": "a", "dist_config.name": "fsdp2", "cutoff_len": 8192}
        | {"micro_batch_size": "MICRO", "global_batch_size": 64}
    },
    "mcore_adapter": {
        "a.yaml": {"model_name_or_path": "Qwen/Qwen3-4B", "cutoff_len": 4096, **MEGATRON}
        | {"per_device_train_batch_size": "MICRO", "gradient_accumulation_steps": "STEPS"}
    },
    "Megatron-LM without a batch": {"run.sh": f"python pretrain_gpt.py {SHAPE} --micro-batch-size MICRO"},
    "Megatron-DeepSpeed": {
        "run.sh": f"python pretrain_gpt.py {SHAPE} --micro-batch-size MICRO --global-batch-size 64 --deepspeed "
        "--deepspeed_config ds.json",
        "ds.json": {"zero_optimization.stage": 0},
    },
    "NeMo": {
        "a.yaml": {"trainer.precision": "bf16", "model.optim.name": "distributed_fused_adam"}
        | {"model.base_config": "8b", "model.encoder_seq_length": 4096, "model.tensor_model_parallel_size": 2}
        | {"model.micro_batch_size": "MICRO", "model.global_batch_size": 64}
    },
    "Primus": {
        "a.yaml": {"modules.pre_trainer.model": "llama3.1_8B.yaml"}
        | {
            f"modules.pre_trainer.overrides.{key}": value
            for key, value in {"micro_batch_size": "MICRO", "global_batch_size": 64, "seq_length": 4096}.items()
        }
    },
    "nanotron": {
        "a.yaml": {"tokens.sequence_length": 4096, "tokens.micro_batch_size": "MICRO", "parallelism.dp": 4}
        | {"tokens.batch_accumulation_per_replica": "STEPS", "model.model_config.vocab_size": 128000}
        | {"model.model_config.num_hidden_layers": 16, "model.model_config.num_attention_heads": 16}
        | {"model.model_config.hidden_size": 2048, "model.model_config.intermediate_size": 8192}
    },
    "Automodel": {
        "a.yaml": {"step_scheduler.global_batch_size": 64, "step_scheduler.local_batch_size": "MICRO"}
        | {"model.pretrained_model_name_or_path": "Qwen/Qwen3-4B", "dataset.seq_len": 4096}
    },
    "torchtitan": {
        "a.toml": {"model.flavor": "8B", "training.seq_len": 4096, "activation_checkpoint.mode": "none"}
        | {"training.local_batch_size": "MICRO", "training.global_batch_size": 64}
    },
    "torchtitan in a pipeline": {
        "a.toml": {"model.flavor": "8B", "training.seq_len": 2048, "activation_checkpoint.mode": "none"}
        | {"training.local_batch_size": 64, "parallelism.pipeline_parallel_degree": 4}
        | {"parallelism.pipeline_parallel_microbatch_size": "MICRO"}
    },
    "verl": {
        "run.sh": "python -m verl.trainer.fsdp_sft_trainer model.partial_pretrain=Qwen/Qwen3-4B data.max_length=8192 "
        "data.train_batch_size=64 data.micro_batch_size_per_gpu=MICRO"
    },
}
QUICK = ("DeepSpeed alone", "axolotl", "torchtitan")
IN_ZERO = ("stage", "overlap_comm", "offload_optimizer", "offload_param")


def nested(keys):
    content = {}
    for key, value in keys.items():
        *sections, name = key.split(".")
        level = content
        for section in sections:
            level = level.setdefault(section, {})
        level[name] = value
    return content


def text_of(name, file):
    if isinstance(file, str):
        return file
    if name.endswith(".toml"):
        return "\n".join(f"{key} = {json.dumps(value)}" for key, value in file.items())
    return json.dumps(nested(file), indent=1)


def edit_script(text, edit):
    verb, *words = shlex.split(edit)
    for flag in words if verb == "drop" else [word for word in (verb, *words) if word.startswith("--")]:
        text = re.sub(rf" {flag}(?= |$)( [^-\s]\S*)*", "", text)
    return text if verb == "drop" else f"{text} {edit}"


def edited(files, edits):
    files = {name: file if isinstance(file, str) else dict(file) for name, file in files.items()}
    config = files.get("a.yaml") or files.get("a.toml")
    for edit in edits:
        edit = edit.removeprefix("FSDP with ").removesuffix(" in the DeepSpeed config")
        bare = edit.removeprefix("drop ")
        if edit.startswith("export "):
            continue
        if bare.startswith("--") or re.fullmatch(r"[\w.]+=\S+", edit):
            files["run.sh"] = edit_script(files["run.sh"], edit)
        elif bare.startswith('"'):
            [(key, value)] = json.loads(f"{{{bare}{': null' * (bare != edit)}}}").items()
            files["ds.json"]["zero_optimization." * (key in IN_ZERO) + key] = value
        elif bare != edit:
            config.update(dict.fromkeys(bare.split()))
        else:
            assert not edit.startswith("set "), "the tool has no key for it"
            [(key, value)] = yaml.safe_load(edit.replace(" = ", ": ")).items()
            section = re.match(r"parallelism_config(?=_)|fsdp(?=_(?!config))", key)
            config[f"{section[0].replace('fsdp', 'fsdp_config')}.{key}" if section else key] = value
    return files


def imported(files, micro_batch_size):
    values = {"MICRO": micro_batch_size, "STEPS": 16 // micro_batch_size}
    texts = [(name, text_of(name, file)) for name, file in files.items()]
    filled = [(name, re.sub(r'"?(MICRO|STEPS)"?', lambda it: str(values[it[1]]), text)) for name, text in texts]
    return import_texts(filled, GIVEN)


@pytest.mark.parametrize(
    ("tool", "micro_batch_size"),
    [
        pytest.param(tool, size, marks=() if size == 16 and tool in QUICK else pytest.mark.slow)
        for tool in RUNS
        for size in (16, 1)  # too large to fit, and slow
    ],
)
def test_files_edited_as_advised_give_the_promised_estimate(tool, micro_batch_size):
    run = imported(RUNS[tool], micro_batch_size)
    result = check_job(run.load(), None, run)
    assert tool.startswith(result.tool)
    assert result.verdict == "fits" or result.fixes
    for edits, promised in [*((fix.edits, fix.estimate) for fix in result.fixes), (result.best_edits, result.best)]:
        estimate = meshplan.estimate(imported(edited(RUNS[tool], edits), micro_batch_size).load())
        figures = [(it.global_batch_size, it.peak_memory_gib, it.step_time_s) for it in (estimate, promised)]
        assert figures[0] == pytest.approx(figures[1]), edits
