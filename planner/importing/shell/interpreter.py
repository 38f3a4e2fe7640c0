"""Follows a script through its functions and the scripts that it sources or starts, and keeps its other commands."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from ....models.base.errors import InputError
from ....models.base.limits import MAX_JOB_BYTES, MAX_NESTING, check_limit, too_deep
from ..launchers import SHELLS, Launcher, unwrap
from ..slurm import sbatch_options, slurm_variables
from ..sources import Command, Files, Source, is_unknown, undecided
from .conditions import Truth
from .flow import Leave
from .streams import Streams
from .syntax import as_meant, first_error_line, parse
from .tools import TOOLS
from .variables import Variables, array

MAX_COMMANDS = 2000
_PROBES = frozenset({"command", "which", "type", "hash", "grep", "getopts", "pgrep", "ping", "nc", "ls"})
_SILENT = frozenset({":", "true", "cd", "pushd", "popd", "mkdir", "module", "ulimit", "trap", "wait", "sleep", "shopt"})
_OF_THE_MACHINE = re.compile(r"(?:rc|profile|activate|conda\.sh|lmod\.sh|modules\.sh|setvars\.sh|/init/bash)$")
_HINT = re.compile(r"^#MESHPLAN[ \t]++([\w.]++)=(\S++)", re.MULTILINE)


class Started(NamedTuple):
    command: Command
    launchers: tuple[Launcher, ...]  # the outermost first


class Interpreter(Streams):
    def __init__(self, source: Source, files: Files, variables: Variables):
        super().__init__(variables)
        self.source, self.files = source, files
        self.started: list[Started] = []
        self.absent: list[str] = []  # files that were sourced, and not found
        self.flaws: list[str] = []
        self.hints: dict[str, tuple[str, str]] = {}  # job keys, each with its value and its file
        self._launchers: tuple[Launcher, ...] = ()
        self._depth = 0

    def read(self) -> None:
        try:
            with suppress(Leave):
                self._script(self.source)
        except RecursionError:
            raise too_deep() from None

    def read_file(self, path: str) -> str:
        source = self._find(path)
        return source.text if source else undecided(re.sub(r"[^\w.-]", "", PurePosixPath(path).name) or "(file)")

    def write_file(self, path: str, text: str, appends: bool) -> None:
        """In memory, where later commands find it."""
        before = next((each for each in self.files.given if each.name == path), None)
        text = (before.text if before and appends else "") + text
        if text and len(text) <= MAX_JOB_BYTES and not path.startswith("/dev/"):
            self.files.given = [*(each for each in self.files.given if each is not before), self._inner(path, text)]

    def command(self, words: list[str]) -> Truth:
        name, *arguments = words
        if name in self.functions:
            return self._call(name, arguments)
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:])
        if builtin := getattr(self, f"_builtin_{name}", None):
            return builtin(arguments)
        if name in ("break", "continue", "return"):
            raise Leave(name)
        if name in _SILENT or name == "false":
            return name != "false"
        if tool := TOOLS.get(PurePosixPath(name).name):
            if (text := tool(arguments, self.input, self.variables)) is not None:
                self.output.append(text)
                return True
        elif name not in _PROBES:
            self._start(words)
        self.unknown_output(PurePosixPath(name).name)
        return None if name in _PROBES or is_unknown(name) else True

    def _builtin_exit(self, arguments: list[str]) -> Truth:
        """A guard against a variable that is set elsewhere must not hide the rest of the script."""
        if self.doubts or (arguments[:1] in ([], ["0"]) and any(each.launchers for each in self.started)):
            raise Leave("exit")
        return True

    def _builtin_test(self, arguments: list[str]) -> Truth:
        return self.test(arguments)

    def _builtin_let(self, arguments: list[str]) -> Truth:
        return [self.calculate(formula) for formula in arguments or ["0"]][-1]

    def _builtin_eval(self, arguments: list[str]) -> Truth:
        return self._code(" ".join(arguments))

    def _builtin_shift(self, arguments: list[str]) -> Truth:
        count = int(arguments[0]) if arguments and re.fullmatch(r"\d{1,4}", arguments[0]) else 1
        self.variables.arguments = self.variables.arguments and self.variables.arguments[count:]
        return True

    def _builtin_set(self, arguments: list[str]) -> Truth:
        if arguments[:1] == ["--"]:
            self.variables.arguments = arguments[1:]
        elif switch := next((word for word in arguments if re.fullmatch(r"[-+][a-z]*a[a-z]*", word)), None):
            self.variables.exports_all = switch[0] == "-"
        return True

    def _builtin_cat(self, arguments: list[str]) -> Truth:
        self.output += map(self.read_file, arguments) if arguments else [self.input]
        return True

    def _builtin_tee(self, arguments: list[str]) -> Truth:
        for path in (word for word in arguments if not word.startswith("-")):
            self.write_file(path, self.input, "-a" in arguments)
        return self._builtin_cat([])

    def _builtin_mapfile(self, arguments: list[str]) -> Truth:
        self.variables.set("".join(arguments[-1:]), array(self.input.splitlines()))
        return True

    _builtin_readarray = _builtin_mapfile

    def _builtin_read(self, arguments: list[str]) -> Truth:
        options = "".join(word for word in arguments if word.startswith("-"))
        names = [word for word in arguments if re.fullmatch(r"[A-Za-z_]\w*", word)]
        text, _, rest = (self.input, "", "") if "d" in options else self.input.partition("\n")
        if not (names and self.input):
            return False
        separator = str(self.variables.values.get("IFS", " "))[:1].strip() or None
        if "a" in options:
            self.variables.set(names[0], array(text.split(separator)))
        else:
            values = text.strip().split(separator, len(names) - 1)
            for name, value in zip(names, [*values, *[text if is_unknown(text) else ""] * len(names)], strict=False):
                self.variables.set(name, value)
        self.input = rest
        return None if is_unknown(text) else True

    def _call(self, name: str, arguments: list[str]) -> Truth:
        body, code = self.functions[name]
        before, self.variables.arguments = self.variables.copy(), arguments
        self.locals.append(set())
        try:
            with self._walking(code):
                return self.run(body)
        except Leave as leave:
            if leave.how != "return":
                raise
            return None
        finally:
            self.variables.arguments = before.arguments
            self.restore(before, self.locals.pop())

    def _source(self, path: str, arguments: list[str]) -> Truth:
        if _OF_THE_MACHINE.search(path):
            return True
        if not (source := self._find(path)):
            self.absent.append(path)
            return True
        before = self.variables.arguments
        self.variables.arguments = arguments or before
        with suppress(Leave):
            self._script(source)
        self.variables.arguments = before
        return True

    def _start(self, words: list[str]) -> None:
        launchers, settings, program = unwrap(words)
        name = PurePosixPath("".join(program[:1])).name
        options = next((at for at, word in enumerate(program) if at and not word.startswith("-")), len(program))
        by_shell = name in SHELLS
        inner: Source | None = None
        if by_shell and any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in program[1:options]):
            inner, program = self._inner(self.source.name, "".join(program[options:][:1])), program[options + 1 :]
        elif (by_shell and options == len(program)) or (launchers and not program):
            inner, program = self._inner(self.source.name, self.input), []
        elif by_shell or name.endswith((".sh", ".sbatch", ".slurm")) or (launchers and launchers[-1].name == "sbatch"):
            program = program[options:] if by_shell else program
            inner = self._find(program[0])
        outer, self._launchers = self._launchers, (*self._launchers, *launchers)
        try:
            if inner:
                variables = self.variables.inherited(program[1:])
                variables.values |= settings
                variables.exported |= settings.keys()
                with self.subshell(variables):
                    self._script(inner)
            elif program:
                self._keep(program, settings)
        finally:
            self._launchers = outer

    def _keep(self, program: list[str], settings: dict[str, str]) -> None:
        innermost = self._launchers[-1].words if self._launchers else ()
        environment = self.variables.texts() | settings
        command = Command(tuple(program), environment, self.source.name, self.source.folder, innermost)
        if not any(each.command.words == command.words for each in self.started):
            check_limit(len(self.started), MAX_COMMANDS, "different commands in a script")
            self.started.append(Started(command, self._launchers))

    def _script(self, source: Source) -> None:
        check_limit(len(source.text), MAX_JOB_BYTES, "bytes in a script")
        outer = self.source, self._launchers
        self.source = source
        self.hints |= {key: (value, source.name) for key, value in _HINT.findall(source.text)}
        given = [word for each in self._launchers if each.name == "sbatch" for word in each.words[1:]]
        if options := [*sbatch_options(source.text), *given]:
            allocation = Launcher("sbatch", ("sbatch", *options))
            self._launchers = (*self._launchers, allocation)
            self.variables.values |= (of_slurm := slurm_variables(allocation.words))
            self.variables.exported |= of_slurm.keys()
        self.variables.values |= dict.fromkeys(("0", "BASH_SOURCE"), PurePosixPath(source.name).name) | {"PWD": "."}
        try:
            self._code(as_meant(source.text))
        finally:
            self.source, self._launchers = outer

    def _code(self, text: str) -> Truth:
        self.spend(len(text))
        code = f"{text}\n".encode(errors="replace")
        root = parse(code)
        if (line := first_error_line(root)) and len(self.flaws) < 3:
            self.flaws.append(f"line {line} of {self.source.name} could not be parsed, so check what follows from it")
        with self._walking(code):
            return self.run(root)

    @contextmanager
    def _walking(self, code: bytes) -> Iterator[None]:
        outer, self.code = self.code, code
        self._depth += 1
        try:
            check_limit(self._depth, MAX_NESTING, "scripts and functions within one another")
            yield
        finally:
            self.code = outer
            self._depth -= 1

    def _find(self, path: str) -> Source | None:
        try:
            found = self.files.find(path, self.source.folder)
        except InputError:  # data, which is no part of the launch
            return None
        return None if found and found.text == self.source.text else found  # it submits itself, or names a namesake

    def _inner(self, name: str, text: str) -> Source:
        return Source(name, text, self.source.folder)
