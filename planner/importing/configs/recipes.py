"""Python configs: torchtitan's recipes, those of Megatron-Bridge and NeMo 2, and scripts that set up a Trainer."""

import ast
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ....models.base.errors import InputError
from ....models.base.messages import located
from ....models.catalogue import load_model
from ...exports.torchtitan.words import ASSUMED, DISPATCHERS, FUSED_QKV, MATRICES, QUANTIZERS, Training
from ..findings import Basis, Findings
from ..sources import Files, Source, is_unknown
from .common import Config
from .names import model_within
from .nemo import read_recipe_settings
from .options import Entries, Entry, Options
from .python_values import CLASS, Object, Program, entries_of_object
from .torchtitan import state_flavor, state_torchtitan
from .trainer import PLAIN, TRL, read_trainer

_BUILDERS = ("build_model_config", "model_registry")
# A flavor's sequence length in torchtitan 0.4, unless the recipe gives one.
_CONTEXTS = {"llama3": 131072, "gpt_oss": 131072, "qwen3": 40960, "qwen3_5": 262144, "deepseek_v3": 16384}
_TRAINER_ARGUMENTS = {"TrainingArguments": PLAIN, "Seq2SeqTrainingArguments": PLAIN, "SFTConfig": TRL}
_BRIDGE_OR_NEMO = re.compile(r"\b(megatron\.bridge|nemo\.collections|nemo_run)\b")
_RECIPE_NAME = re.compile(r"[a-z]\w*\d[bm](_|$)|[a-z]\w*(recipe|train)")
_ASSUMABLE = re.compile(r"model|(train|software)\.[\w.]+")
_SHAPE_CONSTANTS = ("DIM", "VOCAB_SIZE", "NUM_LAYERS")
_SHAPE_ARGUMENTS = ("n_heads", "n_kv_heads", "hidden_dim", "num_experts", "top_k")
_PRICED_TRANSFORMS = re.compile("ContextParallel|AsyncTensorParallel|LoRA|TokenDispatcher|MXFP8|NVFP4|Float8")


def read_python(
    source: Source,
    files: Files,
    function: str = "",
    overrides: Entries | None = None,
    environment: Mapping[str, str] = {},
) -> list[Findings] | None:
    program = Program(source, files, environment, _complete_flavor)
    config = Config(overrides or {}, source.name, source.folder, files)
    is_torchtitan = re.search(r"\btorchtitan", source.text)
    if is_torchtitan or _BRIDGE_OR_NEMO.search(source.text):
        name, root = _recipe(program, function, source)
        found = (_torchtitan if is_torchtitan else _bridge_or_nemo)(program, name, root, config)
        others = [each for each in program.functions() if each != name and _RECIPE_NAME.match(each)]
        if others and not function:
            way = "give the command that starts it" if is_torchtitan else "give a file that holds only that one"
            found[0].note(f"the recipe {name} was read. For another, such as {others[-1]}, {way}")
        return found
    return _trainer(program, config)


def _recipe(program: Program, function: str, source: Source) -> tuple[str, Object]:
    """The named function's result, or else that of the first function that returns a whole config."""
    functions = program.functions()
    if function and function not in program.names:
        raise InputError(f"it has no function {function[:80]!r}", file=source.name, fix="Check the command's --config.")
    made = [each for each in program.named if _is_whole(each)]  # by a script, rather than in a function
    for name in [function] if function else sorted(functions, key=lambda name: (name != "recipe", name[0] == "_")):
        mentioned = len(program.named)
        result = program.call(name)
        while isinstance(result, Object) and result.arguments and _is_whole(result.arguments[0]):
            result = result.arguments[0]  # a transform hands its config on
        if _is_whole(result) or (function and isinstance(result, Object)):
            return name, result
        del program.named[mentioned:]
    if made:
        return "", made[-1]
    fix = "Give the file with the function that makes the whole config."
    raise InputError("no function here returns a training config that can be read", file=source.name, fix=fix)


def _is_whole(value: Any) -> bool:
    return (
        isinstance(value, Object)
        and value.arguments is not None
        and bool({"training", "parallelism", "train", "trainer"} & value.fields.keys())
    )


def _complete_flavor(made: Object) -> None:
    if made.name.endswith(_BUILDERS):
        made.fields.setdefault("flavor", made.arguments[0] if made.arguments else None)
        made.fields["name"] = family = made.name.partition("models.")[2].partition(".")[0]
        if length := made.fields.get("seq_len") or _CONTEXTS.get(family):
            made.fields[Training.SEQ_LEN.value] = length


def _bridge_or_nemo(program: Program, function: str, root: Object, config: Config) -> list[Findings]:
    loaded = [each.arguments[0] for each in program.named if each.name.endswith("pretrained") and each.arguments]
    hub_ids = [name for name in loaded if isinstance(name, str)]
    names = [*hub_ids[:1], *reversed(root.name.split(".")), function, PurePath(config.file).stem]
    return read_recipe_settings(config._replace(entries=entries_of_object(root) | config.entries), names)


def _torchtitan(program: Program, function: str, root: Object, config: Config) -> list[Findings]:
    entries = entries_of_object(root)
    options = config._replace(entries=entries | config.entries).options("torchtitan recipe")
    found, made = options.found, {each.name: each for each in program.named}
    older = options.has("training.seq_len", "training.local_batch_size", f"activation_checkpoint.{CLASS}")
    state_torchtitan(options, counts_tokens=not older)
    if not root.name.endswith("Config"):
        base = root.name.rpartition(".")[2]
        why = f"{function} builds on {root.name}, whose file is not among these"
        found.note(f"{why}: what it sets was taken as absent")
        found.ask("train.seq_len", why)
        found.state("model", model_within(base), base, Basis.INFERRED)
    if flavor := next((each for name, each in reversed(made.items()) if name.endswith(_BUILDERS)), None):
        options.entries |= {f"model.{key}": Entry(flavor.fields[key], flavor.name) for key in ("name", "flavor")}
        state_flavor(options)
    if not older:
        _kernels(options, made)
    _transforms(options, made)
    _assumed(options, program)
    options.ignore("model", "model_spec", "loss", "optim", *(key for key in entries if key.endswith(CLASS)))
    options.not_modelled("override.imports")
    return [options.finish()]


def _kernels(options: Options, made: dict[str, Object]) -> None:
    found, graphs = options.found, f"training.{Training.NO_GRAPHS}"
    options.put("software.cuda_graphs", "none" if options.flag(graphs) else "full", graphs)
    lists = (each.fields.get("local_compile_regions") for each in made.values())
    regions = next((each for each in lists if isinstance(each, list)), None)
    chunked = "chunked" in options.word(f"loss.{CLASS}")
    if chunked or regions != ["loss"]:  # a loss that is only compiled is left to the framework's practice
        options.put("software.fused_loss", chunked, f"loss.{CLASS}")
    basis = Basis.DEFAULT if regions is None else Basis.STATED
    found.state("software.compiled", regions not in ([], ["loss"]), "model.local_compile_regions", basis)
    overlaps = any("AsyncTensorParallel" in name for name in made)
    found.state(
        "software.tp_overlap", overlaps, "AsyncTensorParallelTransform", Basis.STATED if overlaps else Basis.DEFAULT
    )
    if any("Ulysses" in name for name in made):
        found.state("software.cp_kind", "all_to_all", "ContextParallelTransform")


def _transforms(options: Options, made: dict[str, Object]) -> None:
    found = options.found
    for name, each in made.items():
        short = ".".join(part for part in name.split(".") if part[:1].isupper())
        for precision, word in QUANTIZERS.items():
            if word in short and found.settings["train.precision"].value != "fp4":
                found.state("train.precision", precision, short)
        if "Float8" in short and each.arguments is not None:
            found.state("train.precision", "fp8", short)
            found.state("software.fp8_recipe", str(each.fields.get("recipe_name") or "tensorwise").split("_")[0], short)
        for dispatcher, word in DISPATCHERS.items():
            if word in short:
                found.state("software.dispatcher", dispatcher, "TokenDispatcherTransform")
        if isinstance(extra := each.fields.get("kwargs"), dict) and extra.get("non_blocking_capacity_factor"):
            found.state("software.routing", "capacity", short)
        if "Muon" in short:
            found.state("train.optimizer", "muon", short)
        if each.fields.get("moment_dtype") == "bfloat16":
            found.state("train.optimizer_state_dtype", "bf16", f"{short}.moment_dtype")
        if "LoRA" in short and each.arguments is not None and "rank" in each.fields:
            _lora(found, each, short)
        if short.endswith(("Transform", "Converter.Config")) and not _PRICED_TRANSFORMS.search(short):
            found.not_modelled(short)


def _lora(found: Findings, transform: Object, source: str) -> None:
    rank, modules = transform.fields["rank"], transform.fields.get("target_modules")
    if not isinstance(rank, int):
        return found.ask("train.lora.rank", f"{source}'s rank is set elsewhere")
    found.state("train.lora.rank", rank, f"{source}.rank")
    if isinstance(modules, list):
        own = [module for module in modules if isinstance(module, str)]
        tables = (*MATRICES.items(), *FUSED_QKV.items())
        names = [[name for name, its in tables if module in its] or [module] for module in own]
        found.state("train.lora.targets", sorted({name for each in names for name in each}), f"{source}.target_modules")
    return found.default(
        "train.lora.base_dtype", "fp32" if "train.master_weights" not in found.settings else "bf16", source
    )


def _assumed(options: Options, program: Program) -> None:
    """An exported recipe names its model, which counts only while the code beside it has the same sizes."""
    if not isinstance(assumed := program.names.get(ASSUMED), dict):
        if "model" not in options.found.settings:
            options.found.ask("model", "the recipe builds its model in code")
        return
    for key, value in assumed.items():
        if _ASSUMABLE.fullmatch(key) and _is_literal(value):
            options.found.state(key, value, f"{ASSUMED}[{key!r}]", Basis.INFERRED)
    if "model" in options.found.settings and not _has_sizes(options.found.settings["model"].value, program):
        del options.found.settings["model"]
    if "model" not in options.found.settings:
        options.found.ask("model", f"the recipe builds another model than {ASSUMED} names")


def _is_literal(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return depth < 4 and all(_is_literal(part, depth + 1) for part in parts)
    return isinstance(value, str | int | float | None) and not is_unknown(value)


def _has_sizes(reference: Any, program: Program) -> bool:
    with located(within=ASSUMED):
        model = load_model(reference, allow_files=False)
    parts = filter(None, (model, *model.attentions, model.experts))
    sizes = {value for part in parts for _, value in part if isinstance(value, int)}
    keywords = [
        node for node in ast.walk(program.tree) if isinstance(node, ast.keyword) and node.arg in _SHAPE_ARGUMENTS
    ]
    built = {node.value.value for node in keywords if isinstance(node.value, ast.Constant)}
    constants = tuple(map(program.names.get, _SHAPE_CONSTANTS))
    return built <= sizes and constants == (model.hidden_size, model.vocab_size, model.num_layers)


def _trainer(program: Program, config: Config) -> list[Findings] | None:
    def last(*names: str) -> Object | None:
        calls = (each for each in reversed(program.named) if each.arguments is not None)
        return next((each for each in calls if each.name.endswith(names)), None)

    for function in program.functions():
        if not last(*_TRAINER_ARGUMENTS):
            program.call(function)
    if not (arguments := last(*_TRAINER_ARGUMENTS)):
        return None
    entries = entries_of_object(arguments)
    if model := last("ForCausalLM.from_pretrained", "LanguageModel.from_pretrained"):
        name = model.arguments[0] if model.arguments else model.fields.get("pretrained_model_name_or_path")
        entries |= entries_of_object(Object("", model.fields | {"model_name_or_path": name}))
    elif trainer := last("Trainer"):
        entries |= entries_of_object(Object("", {"model_name_or_path": trainer.fields.get("model")}))
    if lora := last("LoraConfig"):
        fields = {
            "use_peft": True,
            "lora_r": lora.fields.get("r", 8),
            "target_modules": lora.fields.get("target_modules"),
        }
        entries |= entries_of_object(Object("", fields))
    if quantized := last("BitsAndBytesConfig"):
        entries |= entries_of_object(Object("", quantized.fields))
    entries = {key: it for key, it in entries.items() if not key.startswith("quantization_config.")}
    dialect = _TRAINER_ARGUMENTS.get(arguments.name.rpartition(".")[2])
    return read_trainer(config._replace(entries=entries | config.entries), dialect)
