"""Parts a command line into its launchers, such as srun and torchrun, and the program that they start."""

import re
from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from ...models.base.limits import check_nesting
from .sources import is_all_unknown, possible_flags

SHELLS = frozenset({"bash", "sh", "zsh", "dash"})
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_OF_RANKS = {
    **{name: name for name in ("torchrun", "deepspeed", "accelerate", "srun", "sbatch", "mpirun")},
    **{"ft_launcher": "torchrun", "accelerate-launch": "accelerate", "mpiexec": "mpirun", "salloc": "sbatch"},
}
_WRAPPERS = frozenset(
    {
        *("env", "exec", "time", "nohup", "setsid", "stdbuf", "numactl", "taskset", "timeout", "sudo", "nice", "nsys"),
        *("uv", "conda", "micromamba", "poetry", "pixi", "singularity", "apptainer", "docker", "podman", "enroot"),
        *("shifter", "ssh", "pdsh", "ray"),
    }
)
_TRAINERS = frozenset({"swift", "megatron", "llamafactory-cli", "lmf", "axolotl", "automodel", "primus-cli", "trl"})
_PYTHON = re.compile(r"python[\d.]*+")
_SETTING = re.compile(r"([A-Za-z_]\w*+)=(.*)", re.DOTALL)
_FILES = (".py", ".sh", ".sbatch", ".slurm")
_SWITCHES = re.compile(r"--(?:standalone|use.env|no.python|run.path|multi.gpu|use.\w++|no.local.rank|force.multi|tpu)")


class Launcher(NamedTuple):
    name: str
    words: tuple[str, ...]  # itself and its options

    def option(self, *names: str) -> str | None:
        """The last value of any of these. Hyphens and underscores are alike.

        An option that is absent may be in a variable that is not known, and then has that for its value.
        """
        value = next((word for before, word in pairwise(self.words) if _may_hold(before, word, names)), None)
        for word, following in zip(self.words, [*self.words[1:], ""], strict=True):
            name, equals, given = word.partition("=")
            if name.lstrip("-").replace("-", "_") in names and name.startswith("-"):
                value = given if equals else following
        return value


def _may_hold(before: str, word: str, names: Sequence[str]) -> bool:
    flags = {flag.lstrip("-").replace("-", "_") for flag in possible_flags(word)}
    return is_all_unknown(word) and (not flags.isdisjoint(names) if flags else not _takes_value(before))


def _takes_value(word: str) -> bool:
    return word.startswith("-") and "=" not in word and not _SWITCHES.fullmatch(word)


def unwrap(words: Sequence[str]) -> tuple[list[Launcher], dict[str, str], list[str]]:
    """The launchers, the variables that wrappers set, and the program with its arguments."""
    launchers: list[Launcher] = []
    settings: dict[str, str] = {}
    rest = list(words)
    for depth in count():
        if not rest:
            break
        check_nesting(depth)
        name = PurePosixPath(rest[0]).name
        if _PYTHON.fullmatch(name):
            at = next((at for at, word in enumerate(rest) if at and (word == "-c" or word[:1] != "-")), len(rest))
            rest = [] if rest[at : at + 1] == ["-c"] else rest[at:]
        elif kind := _MODULES.get(name) or _OF_RANKS.get(name):
            at = _program_index(rest, kind)
            own = ("accelerate", "launch") if kind == "accelerate" and rest[1:2] != ["launch"] else (kind,)
            launchers.append(Launcher(kind, (*own, *(word for word in rest[1:at] if word not in ("-m", "--module")))))
            rest = rest[at:]
        elif name in _WRAPPERS or _SETTING.fullmatch(rest[0]) or (is_all_unknown(name) and any(map(_is_program, rest))):
            at = next((at for at, word in enumerate(rest) if at and _is_program(word)), len(rest))
            settings |= {match[1]: match[2] for word in rest[:at] if (match := _SETTING.fullmatch(word))}
            rest = rest[at:]
        else:
            break
    return launchers, settings, rest


def _is_program(word: str) -> bool:
    name = PurePosixPath(word).name
    known = name in SHELLS or name in _OF_RANKS or name in _TRAINERS or name in _WRAPPERS or _PYTHON.fullmatch(name)
    return not word.startswith("-") and "=" not in word and bool(known or name.endswith(_FILES))


def _program_index(words: list[str], kind: str) -> int:
    """Slurm and MPI have too many options to know which take values, so there the program is told by its name."""
    for at, word in list(enumerate(words))[1:]:
        before = words[at - 1]
        takes_value = _takes_value(before)
        if before in ("-m", "--module") and kind not in ("srun", "sbatch") and not word.startswith("-"):
            return at
        if _is_program(word) and not (takes_value and before.endswith(("name", "-J", "launcher"))):
            return at
        plain = not (word.startswith("-") or takes_value or word == "launch" or is_all_unknown(word))
        if plain and kind in ("torchrun", "deepspeed", "accelerate", "sbatch"):
            return at
    # A program that only a variable names comes last before its own flags.
    named = (
        at
        for at in range(1, len(words))
        if words[at][:1] != "-" and (at == 1 or words[at - 1][:1] != "-" or "=" in words[at - 1])
    )
    return next((at for at in named if words[at] != "launch"), len(words))
