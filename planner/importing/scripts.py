"""From launch scripts to the findings of the training command that they start."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from ...models.base.errors import InputError
from ...models.base.messages import located, printable
from . import megatron
from .findings import Basis, Findings
from .shell.interpreter import Interpreter, Started
from .shell.variables import Variables
from .sources import Command, Files, Source, is_unknown, spelt
from .world import read_world

_NOT_TRAINING = re.compile(r"convert|preprocess|tokeniz|server|generat|export|merge|download|hf2|2hf")
# Variables whose defaults are not worth a note.
_INCIDENTAL = re.compile(
    r"MASTER|PORT|RANK|ADDR|HOST|WANDB|NCCL|DIR|PATH|FILE|ROOT|HOME|LOG|SAVE|LOAD$|CKPT|TOKEN$|KEY|SECRET|PASS|CACHE|^LR"
    r"|NAME$|SEED|OMP_|^USER|WARMUP|INTERVAL|LEARNING|^@$"
)
_NAMES_A_NOTE = 12


def read_scripts(sources: list[Source], files: Files, given: Mapping[str, str], has_company: bool) -> list[Findings]:
    """A script that another one starts is read through that one. One that starts nothing sets variables for all.

    With the company of a config or a log, a script need not say what it trains.
    """
    shells, named = [], set()
    for source in sources:
        files.fetched.clear()
        shells.append(_walked(source, files, Variables.given(given)))
        named |= files.fetched - {source.name}
    files.fetched = named
    alone = [shell for shell in shells if shell.source.name not in named] or shells[:1]
    if len(alone) > 1 and (settings := [shell for shell in alone if not _launches(shell, files)]):
        values = {name: value for shell in settings for name, value in shell.variables.values.items()} | dict(given)
        launches = [shell.source for shell in alone if shell not in settings]
        alone = [_walked(source, files, Variables.given(values)) for source in launches] or alone
    return [found for shell in alone for found in _findings(shell, files, has_company)]


def _walked(source: Source, files: Files, variables: Variables) -> Interpreter:
    shell = Interpreter(source, files, variables)
    with located(file=source.name):
        shell.read()
    return shell


def _launches(shell: Interpreter, files: Files) -> bool:
    try:
        return any(each.launchers for each in shell.started) or any(_training_runs(_programs(shell), files))
    except InputError:  # for lack of another script's variables, perhaps
        return True


def _programs(shell: Interpreter) -> list[Started]:
    """Flags that follow no program, as an export has them, come last as a command of their own."""
    loose = [each.command for each in shell.started if each.command.words[0].startswith("--")]
    programs = [each for each in shell.started if each.command not in loose]
    words = ("", *(word for each in loose for word in each.words))
    return [*programs, *(Started(first._replace(words=words), ()) for first in loose[:1])]


def _findings(shell: Interpreter, files: Files, has_company: bool) -> list[Findings]:
    programs, script = _programs(shell), Findings(shell.source.name, "")
    runs = _training_runs(programs, files)
    started, found = next(runs, (None, []))
    if started is None:
        if not has_company:
            raise _nothing_started(shell)
        script.kind, started = "shell script", next((each for each in reversed(programs) if each.launchers), None)
        script.note("it starts no trainer that is known, so only its count of GPUs was read")
    if started:
        read_world(started.launchers, started.command.environment, script)
    for key, (value, file) in shell.hints.items():
        found.append(Findings(file, ""))
        found[-1].state(key, value, f"#MESHPLAN {key}", Basis.OVERRIDE)
    notes = [*shell.flaws, *_assumptions(shell)]
    if any(each.command.words[0] for each, _ in runs):
        notes.append("it starts several different runs, and the first was read")
    if started and started.command.words[0] and not (last := programs[-1].command.words)[0]:
        notes.append(f"{last[1]} and what follows reach no program: the line before lacks its backslash")
    notes += [f"it sources {path}, which was not found: give that file too" for path in dict.fromkeys(shell.absent)]
    for note in notes:
        script.note(note)
    return [*found, script]


def _training_runs(programs: list[Started], files: Files) -> Iterator[tuple[Started, list[Findings]]]:
    for started in programs:
        if not _NOT_TRAINING.search(PurePosixPath(started.command.words[0]).name):
            with located(file=started.command.file):
                found = _read_command(started.command, files)
            if found:
                yield started, found


def _read_command(command: Command, files: Files) -> list[Findings] | None:
    if found := megatron.read_command(command, files):
        return found
    from .configs import read_command

    return read_command(command, files)


def _nothing_started(shell: Interpreter) -> InputError:
    launched = [each for each in shell.started if each.launchers] or shell.started
    names = dict.fromkeys(spelt(each.command.words[0])[:80] for each in launched)
    runs = f"It runs {', '.join([*names][-4:])}, with no flags or config of a trainer that is known. " if names else ""
    absent = f"It sources {spelt(shell.absent[0])}, which was not found. " if shell.absent else ""
    return InputError(
        "this was read as a shell script, and it starts no training",
        file=printable(shell.source.name),
        fix=printable(f"{runs}{absent}Give the scripts and configs that it names too, or the run's log."),
    )


def _assumptions(shell: Interpreter) -> Iterator[str]:
    told = {name: value for name, value in shell.assumed.items() if not _INCIDENTAL.search(name.upper())}
    values = [
        f"${name} = {value}"
        for name, value in told.items()
        if value and len(value) < 60 and not is_unknown(value) and ("/" not in value or "MODEL" in name)
    ]
    unset = [f"${name}" for name, value in told.items() if not value]
    for taken, names in (("at their defaults", values), ("as unset", unset)):
        for at in range(0, len(names), _NAMES_A_NOTE):
            some = ", ".join(names[at : at + _NAMES_A_NOTE])
            yield f"variables from outside the script were taken {taken}: {some}. --set env.NAME=VALUE gives one"
