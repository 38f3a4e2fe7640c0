"""Megatron-LM's command-line flags, as of megatron-core 0.21.0, and the command that launches them."""

import shlex

from ....models.base.errors import InputError
from ....models.base.values import CURRENT_YEAR
from ....models.catalogue import numerics_notes, numerics_of
from ....models.catalogue.gpus import known_gpu
from ....models.frameworks.megatron_layers import needs_hybrid_model
from ....models.frameworks.megatron_settings import offloaded_modules
from ....models.frameworks.stack import Features
from ....models.layout.layout import Layout
from ....models.memory.parameters import vocabulary_rows
from ....models.workload.workload import Workload, features_of
from ..common import Launch, Setting, Written, nodes, refuse_model, torchrun
from .limits import differences, refuse_unbuildable
from .model_flags import model_flags
from .notes import lora_note, plan_notes
from .plan_flags import plan_flags
from .table import FSDP_STRATEGIES
from .words import command_line

_SETTINGS = (
    Setting("MEGATRON_DIR", "/opt/megatron-lm", "A checkout of Megatron-LM at core 0.21, which has pretrain_gpt.py."),
    Setting("TRAIN_STEPS", "10", "Optimizer steps. The first four are slow: kernels compile, and graphs are captured."),
    Setting("LEARNING_RATE", "1e-4", "Constant. Flags after launch.sh reach Megatron, and override this folder's."),
    Setting("DATA_PATH", "", "The prefix of a Megatron .bin and .idx pair, or weights and prefixes. Empty: mock data."),
    Setting("TOKENIZER", "", "A Hugging Face tokenizer's name or folder. Empty: tokens are plain numbers."),
)
_COMMAND = """\
words="$(xargs printf '%s\\n' <megatron.args)"
mapfile -t flags <<<"$words"
if [[ -n $DATA_PATH ]]; then
    read -ra blend <<<"$DATA_PATH"
    flags+=(--data-path "${{blend[@]}}" --split "100,0,0")
else
    flags+=(--mock-data)
fi
if [[ -n $TOKENIZER ]]; then
    flags+=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER")
else
    flags+=(--tokenizer-type NullTokenizer)
fi
flags+=(--train-iters "$TRAIN_STEPS" --lr "$LEARNING_RATE" --lr-decay-style constant)
flags+=(--eval-iters 0 --eval-interval "$TRAIN_STEPS")
flags+=(--log-interval 1 --log-throughput --log-memory-interval 1)

exec {torchrun} \\
    "$MEGATRON_DIR/{script}" "${{flags[@]}}" "$@"
"""


def write(workload: Workload, layout: Layout) -> Written:
    model, numerics, seq_len = workload.model, numerics_of(workload.model), workload.train.seq_len
    notes = [lora_note(workload.stack.lora)] if workload.stack.lora else []
    try:
        refuse_unbuildable(model, numerics, seq_len)
    except InputError as refusal:
        notes.append(refuse_model(model, refusal))
    features = features_of(workload, layout)
    flags = [
        *model_flags(model, numerics, seq_len, vocabulary_rows(workload.setup, layout.tp) * layout.tp),
        *plan_flags(workload, layout, features),
    ]
    notes += [
        f"Launch on {layout.num_gpus} GPUs (dp={layout.dp}): {torchrun(workload, layout)} {_script(workload)} FLAGS",
        "Add the data, tokenizer, learning rate, evaluation and checkpoint flags. `export --dir` starts on mock data.",
        *plan_notes(workload, layout, features),
        *numerics_notes(model),
        *differences(model, numerics),
    ]
    return Written(f"{command_line(flags)}\n", notes, _environment(workload, layout, features))


def launch(workload: Workload, layout: Layout) -> Launch:
    if lora := workload.stack.lora:  # rather than train every weight
        return Launch({}, f"echo {shlex.quote(lora_note(lora))} >&2\nexit 2\n", ())
    command = _COMMAND.format(torchrun=torchrun(workload, layout), script=_script(workload))
    return Launch({}, f"{_beyond_the_flags(workload, layout)}\n{command}", _SETTINGS)


def _beyond_the_flags(workload: Workload, layout: Layout) -> str:
    gpu, stack, entry = workload.gpu, workload.stack, known_gpu(workload.gpu.name)
    keys = {
        "cluster.gpu": entry and entry.name,
        "cluster.gpus_per_node": gpu.gpus_per_node,
        "cluster.scaleout_gbps": gpu.scaleout_gbps,
        "cluster.pod_gpus": gpu.pod_gpus,
        "cluster.oversubscription": gpu.pod_gpus and gpu.oversubscription,
        "train.mean_document_len": stack.mean_document_len,
        "software.year": stack.age_years and CURRENT_YEAR - stack.age_years,
        "layout.offload.activations": isinstance(share := stack.offload.activations, float) and share,
    }
    if entry and gpu.scaleout_gbps == entry.scaleout_gbps:
        del keys["cluster.scaleout_gbps"]
    if entry and gpu.gpus_per_node == entry.gpus_per_node and nodes(workload, layout)[1] == gpu.host_gpus:
        del keys["cluster.gpus_per_node"]
    lines = "".join(f"#MESHPLAN {key}={value}\n" for key, value in keys.items() if value)
    return f"# For `meshplan import` and `meshplan check`: what the plan assumes, and no flag says.\n{lines}"


def _script(workload: Workload) -> str:
    return "pretrain_hybrid.py" if needs_hybrid_model(workload.model) else "pretrain_gpt.py"


def _environment(workload: Workload, layout: Layout, features: Features) -> dict[str, str]:
    """Before Blackwell, tp and cp want one hardware queue. Expert overlap and FSDP need several, and come first."""
    environment = {}
    if features.ep_overlap or layout.zero in FSDP_STRATEGIES:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    elif layout.tp * layout.cp > 1 and workload.gpu.generation != "blackwell":
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if features.cuda_graphs != "none":
        environment["NCCL_GRAPH_REGISTER"] = "0"
    if offloaded_modules(workload.stack, workload.model):  # or Transformer Engine would offload weights too
        environment["NVTE_CPU_OFFLOAD_V1"] = "1"
    return environment
