"""What the options of sbatch and srun ask for, and the variables that Slurm would set from them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .sources import undecided

_DIRECTIVE = re.compile(r"^[ \t]*+#SBATCH[ \t]++([^#\n]*+)", re.MULTILINE)
_SHORT = {
    "-N": "--nodes",
    "-n": "--ntasks",
    "-G": "--gpus",
    "-C": "--constraint",
    "--tasks-per-node": "--ntasks-per-node",
}
_GPUS = re.compile(r"(?:([A-Za-z][\w.-]*+):)?(\d{1,7})")


class Allocation(NamedTuple):
    nodes: int | None
    gpus_per_node: int | None
    tasks: int | None
    gpu_words: tuple[str, ...]  # that may name the GPU's type
    segment: int | None  # hosts that are kept within one rack


def sbatch_options(script: str) -> list[str]:
    """Slurm reads them up to the first command. Those of a here-document are read with that."""
    head = re.split(r"<<-?\s*+['\"]?\w", script, maxsplit=1)[0]
    return [word.strip("\"'") for line in _DIRECTIVE.findall(head) for word in line.split()]


def allocation_of(words: Sequence[str]) -> Allocation:
    """The last of a repeated option stands."""
    options: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = (
            word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:].lstrip("="))
        )
        options[_SHORT.get(name, name)] = (value if equals else following).strip("\"'")

    def number(name: str) -> int | None:
        digits = re.fullmatch(r"(?:\d++-)?(\d{1,7})", options.get(name, ""))
        return (int(digits[1]) or None) if digits else None

    def gpus(text: str) -> tuple[str, int | None]:
        match = _GPUS.fullmatch(text)
        return (match[1] or "", int(match[2]) or None) if match else ("", None)

    resource = next((part[4:] for part in options.get("--gres", "").split(",") if part.startswith("gpu:")), "")
    asked = [
        gpus(text) for text in (resource, *(options.get(f"--gpus{per}", "") for per in ("-per-node", "-per-task", "")))
    ]
    (_, by_resource), (_, by_node), (_, by_task), (_, in_all) = asked
    nodes, tasks, each = number("--nodes"), number("--ntasks"), number("--ntasks-per-node")
    nodes = nodes or (tasks // each if tasks and each else None)
    each = each or (tasks // nodes if tasks and nodes else None)
    per_node = by_resource or by_node or (by_task and by_task * (each or 1)) or (in_all and in_all // (nodes or 1))
    kinds = [*(kind for kind, _ in asked), *re.split(r"[&,]", options.get("--constraint", ""))]
    tasks = tasks or (nodes and each and nodes * each)
    return Allocation(nodes, per_node or None, tasks or None, tuple(filter(None, kinds)), number("--segment"))


def slurm_variables(words: Sequence[str]) -> dict[str, str]:
    """As the first task on the first node sees them."""
    nodes, gpus, tasks, _, _ = allocation_of(words)
    counts = {
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), nodes),
        **dict.fromkeys(("GPUS_PER_NODE", "GPUS_ON_NODE"), gpus),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks or nodes),
        **dict.fromkeys(("NTASKS_PER_NODE", "TASKS_PER_NODE"), tasks and nodes and tasks // nodes),
        "GPUS": nodes and gpus and nodes * gpus,
        **dict.fromkeys(("NODEID", "PROCID", "LOCALID"), "0"),
        **dict.fromkeys(("JOB_ID", "JOBID"), "1"),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "hosts"),
        "SUBMIT_DIR": ".",
    }
    known = {f"SLURM_{name}": str(value) for name, value in counts.items() if value}
    return known if nodes else known | {name: undecided(name) for name in ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")}
