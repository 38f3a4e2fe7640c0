"""The commands that start those tools: the config that each names, under the flags that override it."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath

from ....models.base.errors import InputError
from ....models.base.messages import located
from ...exports import deepspeed as deepspeed_export
from ..findings import Basis, Findings
from ..sources import Command, Files, Source, is_all_unknown, unknown_names
from .accelerate import read_accelerate
from .common import Config, content_of, find_config
from .deepspeed import read_named_deepspeed
from .documents import Reader, read_config, read_entries
from .llama_factory import read_factory
from .megatron_core import read_swift_megatron
from .names import model_within
from .nemo import is_nemo, read_nemo
from .options import Entries, entries_of, entries_of_words
from .plan_file import plan_beside
from .recipes import read_python
from .torchtitan import is_torchtitan, read_torchtitan
from .trainer import AS_SUPERVISED, AXOLOTL, DIALECTS, SWIFT, TRL, read_trainer
from .verl import is_verl, read_verl

# By a command's first words. Each of these tools also has commands that do not train.
_PROGRAMS: dict[str, Reader] = {
    r"(swift|swift\.cli\.main) (sft|pt|rlhf)\b|\S*swift[./]cli[./](sft|pt|rlhf)\b": partial(
        read_trainer, dialect=SWIFT
    ),
    r"megatron (sft|pt|rlhf)\b|\S*_megatron[./](sft|pt|rlhf)\b": read_swift_megatron,
    r"(llamafactory-cli|lmf|llamafactory\.cli) (train|sft)\b|\S*llamafactory/launcher": read_factory,
    r"axolotl train\b|axolotl\.cli\.train\b": partial(read_trainer, dialect=AXOLOTL),
    r"trl (sft|dpo|grpo|kto)\b|\S*trl[./]scripts[./]": partial(read_trainer, dialect=TRL),
    r"\S*torchtitan[./]train\b|\S*run_(llama_)?train\.sh\b": read_torchtitan,
}
_OTHER_WORK = re.compile(
    r"(swift|megatron|llamafactory-cli|lmf|axolotl|trl|pip3?|cp|mv|cat|echo|rm|ls|sed|envsubst|yq|jq|tee|git|conda) "
    r"|\S*(preprocess|merge|convert|export|infer|generate|eval)[^\s/]*+( |$)"
)
_OF_SEVERAL_MODELS = re.compile(r"(?<![a-z])(dpo|kto|orpo|grpo|rloo)(?![a-z])")
_CONFIG_FLAGS = ("job.config_file", "config_file", "config", "c", "yaml_path", "exp")
_CONFIG_VARIABLES = {"run_train.sh": "CONFIG_FILE", "run_llama_train.sh": "CONFIG_FILE", "run_pretrain.sh": "EXP"}
_TOLD_BY_A_CONFIG = ("model", "train.seq_len", "layout.micro_batch_size")
_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def read_command(command: Command, files: Files) -> list[Findings] | None:
    """None: it starts no training program that is known."""
    if not command.words:
        return None
    program = " ".join(command.words[:2])
    spellings = (program, program.removeprefix(str(PurePosixPath(command.words[0]).parent) + "/"))
    reader = next((read for start, read in _PROGRAMS.items() if any(re.match(start, it) for it in spellings)), None)
    if not reader and _OTHER_WORK.match(spellings[1]):
        return None
    words, loose = _without_loose_variables(command.words)
    with located(file=command.file):
        found = [*_launcher(command, files), *(_program(command._replace(words=words), files, reader) or [])]
    if found and program.startswith("swift ") and _is_one_process_on_several(command):
        found[-1].not_modelled("without NPROC_PER_NODE, one process spreads the layers over the GPUs (priced as dp)")
    if found and (method := _OF_SEVERAL_MODELS.search(spellings[1])):
        found[-1].not_modelled(f"{method[0]} ({AS_SUPERVISED})")
    for word in loose if found else ():
        found[-1].note(f"{word} is set outside the script, and was taken to add no flag")
    return found or None


def _is_one_process_on_several(command: Command) -> bool:
    variables = command.environment
    return "," in variables.get("CUDA_VISIBLE_DEVICES", "") and not (command.launcher or "NPROC_PER_NODE" in variables)


def _without_loose_variables(words: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """A variable from outside is a flag's value if it follows one. Elsewhere it stands for further flags."""
    kept = [words[0]]
    loose: list[str] = []
    for before, word in pairwise(words):
        if not is_all_unknown(word):
            kept.append(word)
        elif unknown_names(word) != ["@"]:
            (kept if before.startswith("-") and "=" not in before else loose).append(word)
    return tuple(kept), loose


def _launcher(command: Command, files: Files) -> list[Findings]:
    if not any("accelerate" in word for word in command.launcher[:1]):
        return []
    flags = entries_of_words(command.launcher[1:])
    source, entries = Source(command.file, "", command.folder), flags
    if "config_file" in flags:
        path = str(flags["config_file"].value)
        if not (named := find_config(files, path, command.folder, "distributed_type")):
            return [_not_here(command, "accelerate config", path, asks=["layout.zero"])]
        source, entries = named, entries_of(content_of(named)) | flags
    elif not {"use_fsdp", "use_deepspeed", "multi_gpu"} & flags.keys():
        found = read_entries(entries, source, files, command.environment, read_accelerate) or []
        found[0].note("accelerate also reads the default config in your home folder, if there is one; give that too")
        return found
    return read_entries(entries, source, files, command.environment, read_accelerate) or []


def _program(command: Command, files: Files, reader: Reader | None) -> list[Findings] | None:
    words = ["--config" if word == "-c" else word for word in command.words[1:]]
    flags, environment = entries_of_words(words), command.environment
    script = Source(command.file, "", command.folder)
    if module := flags.pop("module").value if "module" in flags else environment.get("MODULE") if reader else None:
        function = flags.pop("config").value if "config" in flags else environment.get("CONFIG", "")
        return _recipe(command, files, str(module), str(function), flags)
    path = _config_path(command, words, flags)
    if path and (named := files.find(path, command.folder)):
        return read_entries(entries_of(content_of(named)) | flags, named, files, environment, reader)
    config = Config(flags, command.file, command.folder, files, absent_prefix="--")
    if not reader and is_verl(config):
        return read_verl(config)
    if not reader and is_nemo(config):
        reader, config = read_nemo, config._replace(absent_prefix="")
    reader = reader or (read_torchtitan if is_torchtitan(config) else _trainer_of(config))
    if path and (reader or command.launcher):
        return [*(reader(config) if reader else []), _not_here(command, "config", path)]
    if reader:
        return reader(config)
    return _own_script(command, files, script, flags)


def _trainer_of(flags: Config) -> Reader | None:
    """axolotl always has a file, so other scripts' --base_model is no sign of it."""
    dialect = next((each for each in DIALECTS if each is not AXOLOTL and flags.has(*each.signs)), None)
    return dialect and partial(read_trainer, dialect=dialect)


def _config_path(command: Command, words: Sequence[str], flags: Entries) -> str | None:
    if "config_name" in flags and "config_path" in flags:  # Hydra's
        return f"{flags['config_path'].value}/{str(flags['config_name'].value).removesuffix('.yaml')}.yaml"
    values = [str(flags[key].value) for key in _CONFIG_FLAGS if key in flags]
    if "job.config_file" in flags:
        return values[0]
    positional = [
        word for before, word in zip(["", *words], words, strict=False) if before[:1] != "-" and "=" not in word
    ]
    variable = command.environment.get(_CONFIG_VARIABLES.get(PurePosixPath(command.words[0]).name, ""), "")
    return next((path for path in (*values, *positional, variable) if path.endswith(_SUFFIXES)), None)


def _recipe(command: Command, files: Files, module: str, function: str, flags: Entries) -> list[Findings] | None:
    paths = (f"{module.replace('.', '/')}.py", f"torchtitan/models/{module}/config_registry.py")
    if not (source := next(filter(None, (files.find(path, command.folder) for path in paths)), None)):
        found = _not_here(command, "torchtitan recipe", paths[0])
        found.state("software.framework", "torchtitan", "--module")
        found.state("model", model_within(function), "--config", Basis.INFERRED)
        return [found]
    # A launch folder's TRAIN_STEPS is the length of a first trial, and not the plan's.
    environment = {name: value for name, value in command.environment.items() if name != "TRAIN_STEPS"}
    return read_python(source, files, function, flags, environment)


def _own_script(command: Command, files: Files, script: Source, flags: Entries) -> list[Findings] | None:
    """A launch folder's train.py, or a script of the user's that holds its settings or hands DeepSpeed its config."""
    if not command.words[0].endswith(".py"):
        return None
    for key in ("deepspeed_config", "deepspeed", "ds_config"):
        if str((flags.get(key) or ("",))[0]).endswith(".json"):
            config = Config(flags, command.file, command.folder, files)
            return read_named_deepspeed(config.options("DeepSpeed config"), key, config)
    if plan_beside(script, files):
        if any("accelerate" in word for word in command.launcher[:1]):
            return []
        if engine := files.find(deepspeed_export.FILE_NAME, command.folder):
            return read_config(engine, files)
    source = files.find(command.words[0], command.folder)
    wanted = source and re.search(
        r"TrainingArguments\(|SFTConfig\(|\bmegatron\.bridge\b|\bnemo\.collections\b", source.text
    )
    if not (source and wanted):
        return None
    try:
        return read_python(source, files, overrides=flags, environment=command.environment)
    except InputError:  # nobody asked for this file to be read
        return None


def _not_here(command: Command, what: str, path: str, asks: Sequence[str] = _TOLD_BY_A_CONFIG) -> Findings:
    found = Findings(command.file, f"command of a missing {what}")
    why = f"the {what} {path} is not here, so give that file too"
    found.note(f"{why}; what it sets was taken as absent")
    for key in asks:
        found.ask(key, why)
    return found
