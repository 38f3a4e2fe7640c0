"""Launch scripts of the usual forms, to their jobs."""
# ruff: noqa: E501 (a sample reads best on one line)

import pytest
import yaml

import meshplan
from meshplan.models.base.errors import InputError
from meshplan.planner.importing.imported import IncompleteError
from meshplan.planner.importing.kinds import is_foreign_text
from meshplan.planner.importing.run import import_texts

SHAPE = "--num-layers 12 --hidden-size 1024 --num-attention-heads 16 --vocab-size 32000 --max-position-embeddings 2048"
BATCH = "--seq-length 2048 --micro-batch-size 2 --global-batch-size 64 --bf16"
PROGRAM = f"pretrain_gpt.py {SHAPE} {BATCH}"
LAUNCH = f"torchrun --nproc_per_node 8 {PROGRAM}"
PP = "--pipeline-model-parallel-size"


def read(*texts, **given):
    named = [text if isinstance(text, tuple) else ("run.sh", text) for text in texts]
    return import_texts(named, {"cluster.gpu": "h100"} | given)


def value(run, key):
    return run.settings[key].value if key in run.settings else None


def test_what_is_absent_takes_megatrons_default_and_not_a_tuned_one():
    job = read(f"torchrun --nproc_per_node 8 pretrain_gpt.py {SHAPE} --seq-length 2048 --micro-batch-size 2").load()
    assert (job.train.precision, job.train.global_batch_size, job.layout.zero) == ("fp32", 16, (0,))
    assert (job.software.dp_overlap, job.software.tp_overlap, job.software.fused_loss) == (False, False, False)
    model = job.model
    assert (model.mlp_size, model.learned_positions, model.norm, model.gated_mlp) == (4096, 2048, "layer", False)
    assert model.tied_embeddings and model.attention.dropout and model.mlp_bias


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--model-parallel-size 2", "layout.tp", 2),
        ("--tensor-model-parallel-size 2 --tensor-model-parallel-size=4", "layout.tp", 4),
        ("--checkpoint-activations", "layout.recompute", "full"),
        ("--checkpoint-activations", "software.attention", "unfused"),
        ("--activations-checkpoint-method uniform", "layout.recompute", "full"),
        ("--recompute-method uniform --recompute-num-layers 1", "layout.recompute", "none"),
        ("--recompute-activations --num-experts 8", "layout.recompute_modules", ["core_attn"]),
        (f"{PP} 2 --recompute-granularity full --recompute-method block --recompute-num-layers 2", "layout.recompute_layers", [2, 2]),
        (f"{PP} 2 --recompute-granularity full --recompute-method block --recompute-num-layers 6", "layout.recompute", "full"),
        (f"{PP} 2 --num-layers-per-virtual-pipeline-stage 2", "layout.vpp", 3),
        (f"{PP} 4 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 3", "layout.stage_layers", [1, 4, 4, 3]),
        (f"{PP} 2 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split --num-layers-per-virtual-pipeline-stage 1", "layout.stage_layers", [0, *[1] * 12, 0]),
        (f"{PP} 2 --pipeline-model-parallel-layout 'Et*3|(tt|)*2,t*5,L'", "layout.stage_layers", [3, 2, 2, 5]),
        ("--num-experts 8 --tensor-model-parallel-size 2", "layout.etp", 2),
        ("--num-experts 8 --moe-token-dispatcher-type flex --moe-enable-deepep", "software.dispatcher", "deepep"),
        ("--num-experts 8", "software.routing", "dropless"),
        ("--num-experts 8 --moe-router-force-load-balancing", "software.routing", "balanced"),
        ("--fp8-format hybrid", "software.fp8_recipe", "delayed"),
        ("--use-custom-fsdp --data-parallel-sharding-strategy optim_grads", "layout.zero", 2),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", "layout.shard_size", 4),
        ("--deepspeed --zero-stage 2 --ds-sequence-parallel-size 2", "software.cp_kind", "all_to_all"),
        ("--cuda-graph-impl local --cuda-graph-scope full_iteration", "software.cuda_graphs", "full"),
        ("--train-samples 1000", "train.total_tokens", 2_048_000),
    ],
)  # fmt: skip
def test_a_flag_means_what_it_does_to_megatron(flags, key, expected):
    assert value(read(f"{LAUNCH} {flags}"), key) == expected


def test_a_pattern_of_layers_is_parsed_and_never_evaluated():
    model = read(f"{LAUNCH} --num-experts 8 --moe-layer-freq '([0]*3+[1]*9)'").load().model
    assert [layer.moe for layer in model.layers] == [False] * 3 + [True] * 9
    with pytest.raises(InputError, match=r"run\.sh: --moe-layer-freq: .* is no pattern of layers"):
        read(f"{LAUNCH} --num-experts 8 --moe-layer-freq '[len(\"a\")]*12'")


def test_a_split_that_megatron_refuses_is_told():
    run = read(f"{LAUNCH} {PP} 8")
    assert "12 layers over 8 chunks" in value(run, "run.refusal")
    assert "stage_layers" not in run.job["layout"]


@pytest.mark.parametrize(
    ("script", "gpus"),
    [
        ("N=4; python -m torch.distributed.launch --nproc_per_node=8 --nnodes $((N/2)) PROGRAM", 16),
        ("#SBATCH -N 4\n##SBATCH -N 9\n#SBATCH --gres=gpu:8\nsrun torchrun --nnodes $SLURM_NNODES --nproc-per-node gpu PROGRAM", 32),
        ("#SBATCH --nodes=2 --ntasks-per-node=8 # all\nsrun -l --container-image x.sqsh sh -c 'python -u PROGRAM'", 16),
        ("#SBATCH --nodes=8\n#SBATCH --gpus-per-node=4\nsrun -N 2 -n 8 python PROGRAM", 8),
        ("#SBATCH --nodes=4\nH=($(scontrol show hostnames))\nsrun torchrun --nnodes ${#H[@]} --nproc_per_node 8 PROGRAM", 32),
        ("cat > j.sbatch <<'E'\n#SBATCH -N 2\ntorchrun --nnodes $SLURM_NNODES --nproc_per_node 8 PROGRAM\nE\nsbatch -N 4 j.sbatch", 32),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 deepspeed PROGRAM", 4),
        ("deepspeed --include a:0,1@b:0,1 PROGRAM", 4),
        ("export WORLD_SIZE=4; python PROGRAM", 4),
        ("mpirun -np 16 -x PATH python PROGRAM", 16),
        ("accelerate launch --multi_gpu --num_processes 16 PROGRAM", 16),
        ("docker run -e A=1 image nsys profile -o x torchrun --standalone --nproc_per_node 2 PROGRAM", 2),
        ("Start it so:\n```bash\n$ torchrun --nproc_per_node 4 \\ \n  PROGRAM --load <your path> \\\n\n```\nIt's slow.", 4),
    ],
)  # fmt: skip
def test_the_gpus_follow_from_the_launcher(script, gpus):
    assert read(script.replace("PROGRAM", PROGRAM)).job["cluster"]["num_gpus"] == gpus


@pytest.mark.parametrize("launcher", ["torchrun $OPTIONS", "torchrun --nnodes $N --nproc_per_node 8", "deepspeed"])
def test_a_count_of_gpus_that_is_set_elsewhere_is_asked_for(launcher):
    with pytest.raises(IncompleteError, match="missing --num-gpus"):
        read(f"{launcher} {PROGRAM}")


def test_slurm_and_the_script_may_name_the_gpu():
    script = f"#SBATCH --nodes=2\n#SBATCH --gres=gpu:h200:4\nsrun torchrun --nnodes 2 --nproc_per_node 4 {PROGRAM}"
    assert import_texts([("j", script)]).job["cluster"] == {"gpu": "H200_141G_SXM", "num_gpus": 8, "gpus_per_node": 4}
    assert import_texts([("j", f"#MESHPLAN cluster.gpu=4090\n{LAUNCH}")]).job["cluster"]["gpu"] == "4090"


def test_a_default_is_noted_and_a_variable_from_outside_is_asked_for():
    script = f"{LAUNCH} --tensor-model-parallel-size ${{TP:-2}} {PP} $PP"
    with pytest.raises(IncompleteError, match=r"missing --pp.*Megatron-LM launch.*depends on \$PP") as raised:
        read(script)
    assert raised.value.missing == {"layout.pp": "--pp"}
    for given in ({"layout.pp": "2"}, {"env.PP": "2"}):
        run = read(script, **given)
        assert (run.job["layout"]["dp"], run.job["layout"]["stage_layers"]) == (2, [6, 6])
        assert any("$TP = 2" in note for note in run.notes)


def test_a_ladder_on_an_argument_is_asked_for_or_follows_its_caller():
    ladder = f'if [ $1 = a ]; then P=--fp16; elif [ $1 = b ]; then P="--bf16 --fp8-format e4m3"; fi\n{LAUNCH[:-6]} $P'
    with pytest.raises(IncompleteError, match="missing --precision"):
        read(ladder)
    assert read(ladder, **{"env.1": "a"}).job["train"]["precision"] == "fp16"
    assert read(ladder, ("go.sh", "cd x && sh ./run.sh b")).job["train"]["precision"] == "fp8"


def test_files_that_belong_together(tmp_path):
    (tmp_path / "sizes.sh").write_text("TP=4\n")
    (script := tmp_path / "run.sh").write_text(f'source "$(dirname "$0")/sizes.sh"\n{LAUNCH} --model-parallel-size $TP')
    assert meshplan.import_run(script, {"cluster.gpu": "h100"}).job["layout"]["tp"] == 4
    with pytest.raises(IncompleteError, match="missing --tp"):  # a pasted text reads nothing from the disk
        read(f"source {tmp_path}/sizes.sh\n{LAUNCH} --model-parallel-size $TP")
    assert (
        read(("site.sh", "pip install -U x\nexport TP=2"), f"{LAUNCH} --model-parallel-size $TP").job["layout"]["tp"]
        == 2
    )
    with pytest.raises(InputError, match=r"the files disagree: a\.sh has 2 .* but b\.sh has 4"):
        read(("a.sh", f"{LAUNCH} {PP} 2"), ("b.sh", f"{LAUNCH} {PP} 4"))


def test_deepspeeds_stage_is_its_configs():
    script = f'cat > $D/ds.json <<E\n{{"zero_optimization": {{"stage": ${{Z:-0}}}}}}\nE\n{LAUNCH} --deepspeed'
    assert read(f"{script} --deepspeed_config $D/ds.json").job["layout"]["zero"] == 0


def test_what_is_not_modelled_is_listed_and_what_costs_nothing_is_not():
    run = read(
        f"{LAUNCH} --lr 1e-4 --save x --fp32-residual-connection --a-forks-own 3 --optimizer sgd \\\n# x\n--fp16"
    )
    assert {*run.unmodelled} == {"--fp32-residual-connection", "--a-forks-own 3", "--optimizer sgd, priced as adam"}
    assert run.job["train"]["precision"] == "bf16"
    assert any("--fp16 and what follows reach no program" in note for note in run.notes)


def test_a_vocabulary_is_taken_from_the_tokenizers_name_or_asked_for():
    script = LAUNCH.replace("--vocab-size 32000", "--tokenizer-model /models/%s")
    assert read(script % "Meta-Llama-3-8B").load().model.vocab_size == 128_256
    with pytest.raises(IncompleteError, match=r"missing --set model\.vocab_size=VALUE"):
        read(script % "ours")
    assert read(script % "ours", **{"model.vocab_size": "64k"}).load().model.vocab_size == 65_536


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "#!/bin/sh\npip install -U x\npython prepare.py --all", "read as a shell script, and it starts no"),
        ("a.txt", "Dear all,\nthe run is slow", "no launch script, config or training log: it starts 'Dear all,'"),
        ("a.log", "all is well", "read as a log, and no line"),
        ("a.sh", f"{LAUNCH} {PP}", f"{PP}: it has no value"),
        ("a.sh", f"{LAUNCH} --micro-batch-size two", "--micro-batch-size: expected a"),
        ("a.sh", f"{LAUNCH} --group-query-attention --num-query-groups 3", "3 does not divide 16 heads"),
    ],
)
def test_an_error_says_what_the_file_was_taken_to_be(name, text, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read((name, text))


def test_jobs_and_measured_runs_are_left_to_their_own_readers():
    assert is_foreign_text(LAUNCH)
    assert not is_foreign_text("model: gpt2\ncluster: {gpu: h100}\n# step: 1  loss: 2")
    assert not is_foreign_text('{"note": "3.0s/it]", "measured": {}}\n{"measured": {}}\n', "runs.jsonl")


def test_the_command_prints_a_job_that_loads_or_names_the_missing_flags(cli, tmp_path):
    (script := tmp_path / "run.sh").write_bytes(f"{LAUNCH} \\\r\n  {PP} 2\r\n".encode("utf-16"))
    refused = cli("import", script)
    assert refused.code == 2 and "missing --gpu" in refused.err
    printed = cli("import", script, "--gpu", "h100", "--tp", "2")
    answer = cli("import", script, "--gpu", "h100", "--tp", "2", "--json").json
    assert yaml.safe_load(printed.out) == answer["job"] and answer["measured"] is None
    assert answer["job"]["layout"]["tp"] == 2
    assert meshplan.estimate(meshplan.load_job(answer["job"])).layout.dp == 2
    assert answer["sources"]["layout.pp"] == {"file": str(script), "key": PP, "basis": "stated"}
