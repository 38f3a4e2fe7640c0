"""Walks a script's tree: assignments, branches and loops."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tree_sitter import Node

from ....models.base.limits import check_limit
from ..sources import is_unknown, is_unset, unknown_names
from .arithmetic import as_assignment, calculate
from .conditions import Truth, all_of, any_of, holds, matches, negated
from .variables import Variables, array, items, merged
from .words import text_of, words_of

MAX_STEPS = 50_000
_CHARACTERS_A_STEP = 100
_MOST_ROUNDS = 256  # of one loop
_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_KEYED = re.compile(r"\[([^]]*+)\]=(.*)", re.DOTALL)

Step = Callable[[], Truth]


class Leave(Exception):
    """`how` is exit, fail, return, break or continue."""

    def __init__(self, how: str):
        super().__init__(how)
        self.how = how


class Flow(ABC):
    def __init__(self, variables: Variables):
        self.variables = variables
        self.code = b""
        self.functions: dict[str, tuple[Node, bytes]] = {}
        self.assumed: dict[str, str] = {}  # variables from outside, with the values that they were taken to have
        self.input, self.output = "", list[str]()
        self.doubts = 0  # enclosing branches that are not sure
        self.locals: list[set[str]] = []
        self._work, self._cause, self._in_ladder = 0, "", False

    @abstractmethod
    def read_file(self, path: str) -> str: ...

    def assume(self, name: str, value: str) -> None:
        self.assumed.setdefault(name, value)

    def spend(self, characters: int) -> None:
        self._work += characters
        check_limit(self._work // _CHARACTERS_A_STEP, MAX_STEPS, "steps in a script")

    def run(self, node: Node) -> Truth:
        self.spend(_CHARACTERS_A_STEP + 4 * len(self.variables.values))  # a step may copy them
        return getattr(self, f"_on_{node.type}", self._on_program)(node)

    def run_all(self, nodes: Sequence[Node]) -> Truth:
        status: Truth = True
        for node in nodes:
            status = self.run(node) if node.is_named and node.type != "comment" else status
        return status

    def output_of(self, substitution: Node) -> str:
        with self.captured() as output, self.subshell():
            for redirect in substitution.children_by_field_name("redirect"):  # $(<file)
                output.append(self.read_file(text_of(self, redirect.children[-1])))
            self.run_all(substitution.children)
        return "".join(output)

    @contextmanager
    def captured(self) -> Iterator[list[str]]:
        outer, self.output = self.output, []
        try:
            yield self.output
        finally:
            self.output = outer

    @contextmanager
    def subshell(self, variables: Variables | None = None) -> Iterator[None]:
        outer, self.variables = self.variables, variables or self.variables.copy()
        try:
            yield
        except Leave:
            pass
        finally:
            self.variables = outer

    def test(self, words: Sequence[str]) -> Truth:
        def settle(word: str, asks_if_set: bool) -> str:
            """A switch from the environment is off. A choice among several, or an argument, must be given."""
            name = "".join(unknown_names(word))
            if not is_unset(word) or not (asks_if_set or not (self._in_ladder or name.isdecimal())):
                return word
            self.assume(name, "")
            return ""

        if (truth := holds(words, settle)) is None:
            self._cause = next((name for word in words for name in unknown_names(word)), "(test)")
        return truth

    def calculate(self, formula: str) -> Truth:
        name, expression = as_assignment(formula) or ("", formula)
        value = calculate(expression, self.variables.text)
        if name:
            self.variables.set(name, value)
        self._cause = next(iter(unknown_names(value)), self._cause)
        return None if is_unknown(value) else value != "0"

    def _on_program(self, node: Node) -> Truth:
        return self.run_all(node.children)

    def _on_compound_statement(self, node: Node) -> Truth:
        if node.children[0].type == "((":
            return self.calculate(text_of(self, node, node.start_byte + 2, node.end_byte - 2))
        return self.run_all(node.children)

    def _on_subshell(self, node: Node) -> Truth:
        if self.code.startswith(b"((", node.start_byte) and self.code.endswith(b"))", 0, node.end_byte):  # after a `!`
            return self.calculate(text_of(self, node, node.start_byte + 2, node.end_byte - 2))
        with self.subshell():
            return self.run_all(node.children)
        return None

    def _on_negated_command(self, node: Node) -> Truth:
        return negated(self.run_all(node.children))

    def _on_function_definition(self, node: Node) -> Truth:
        if (name := node.child_by_field_name("name")) and (body := node.child_by_field_name("body")):
            self.functions[text_of(self, name)] = body, self.code
        return True

    def _on_test_command(self, node: Node) -> Truth:
        start, end = node.children[0].end_byte, node.children[-1].start_byte
        if node.children[0].type == "((":
            return self.calculate(text_of(self, node, start, end))
        return self.test(words_of(self, node, start, end))

    def _on_variable_assignment(self, node: Node) -> Truth:
        target, sign, value = node.children[0], node.children[1], node.child_by_field_name("value")
        name, _, index = text_of(self, target).removesuffix("]").partition("[")
        old = self.variables.values.get(name, "") if sign.type == "+=" or index else ""
        kept = old if isinstance(old, dict) else array([old] if old else [])
        if value and value.type == "array":
            words = words_of(self, value, value.start_byte + 1, value.end_byte - 1)
            keyed = {match[1]: match[2] for word in words if (match := _KEYED.fullmatch(word))}
            self.variables.set(name, kept | keyed if keyed else array([*items(kept), *words]))
        elif index:
            self.variables.set(name, kept | {index: text_of(self, node, sign.end_byte)})
        else:
            self.variables.set(name, "".join(items(old)[:1]) + text_of(self, node, sign.end_byte))
        return True

    def _on_declaration_command(self, node: Node) -> Truth:
        keyword, *parts = node.children
        options = "".join(text_of(self, part) for part in parts if part.type == "word")
        for part in parts:
            assigns = part.type == "variable_assignment"
            name, equals, value = text_of(self, part.children[0] if assigns else part).partition("=")
            if assigns:
                self.run(part)
            elif equals:
                self.variables.set(name, value)
            if assigns and "-i" in options:
                self.calculate(f"{name} = {self.variables.text(name)}")
            if keyword.type == "export" or "-x" in options:
                self.variables.exported.add(name)
            elif keyword.type == "local" and self.locals:
                self.locals[-1].add(name)
        return True

    def _on_unset_command(self, node: Node) -> Truth:
        for name in words_of(self, node)[1:]:
            self.variables.set(name, "")
        return True

    def _on_list(self, node: Node) -> Truth:
        left, right = node.named_children[0], node.named_children[-1]
        both = any(child.type == "&&" for child in node.children)
        first = self.run(left)
        if first is not None:
            return self.run(right) if first == both else first
        second: list[Truth] = [None]

        def maybe() -> Truth:
            second[0] = self.run(right)
            return None

        self._either([maybe, lambda: None])
        return (all_of if both else any_of)([None, *second])

    def _on_if_statement(self, node: Node) -> Truth:
        clauses = [node, *(child for child in node.children if child.type in ("elif_clause", "else_clause"))]
        is_ladder = any(clause.type == "elif_clause" for clause in clauses)
        branches = []
        for clause in clauses:
            parts = [child for child in clause.children if child.type not in ("elif_clause", "else_clause")]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            branches.append((partial(self._condition, parts[:then], is_ladder), partial(self.run_all, parts[then:])))
        return self._first_that_holds(branches)

    def _condition(self, nodes: Sequence[Node], is_ladder: bool) -> Truth:
        outer, self._in_ladder = self._in_ladder, is_ladder
        try:
            return self.run_all(nodes)
        finally:
            self._in_ladder = outer

    def _on_case_statement(self, node: Node) -> Truth:
        subject = text_of(self, value) if (value := node.child_by_field_name("value")) else ""

        def chosen(patterns: Sequence[Node]) -> Truth:
            self._cause = next(iter(unknown_names(subject)), self._cause)
            return any_of([matches(subject, each) for part in patterns for each in text_of(self, part).split("|")])

        branches = []
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            body = [child for child in item.children if child not in patterns]
            branches.append((partial(chosen, patterns), partial(self.run_all, body)))
        return self._first_that_holds(branches)

    def _first_that_holds(self, branches: Sequence[tuple[Step, Step]]) -> Truth:
        possible: list[Step] = []
        for condition, body in branches:
            if (truth := condition()) is not False:
                possible.append(body)
            if truth:
                return self._either(possible) if possible[1:] else body()
        # Of several choices, the script is taken to be run with one.
        return self._either(possible if possible[1:] else [*possible, lambda: True]) if possible else True

    def _either(self, branches: Sequence[Step]) -> Truth:
        before, cause, outcomes = self.variables, self._cause or "(test)", []
        self.doubts += 1
        try:
            for branch in branches:
                self.variables = before.copy()
                try:
                    branch()
                except Leave as leave:
                    if leave.how in ("exit", "fail"):
                        continue
                outcomes.append(self.variables)
        finally:
            self.doubts -= 1
            self.variables = merged(outcomes, cause) if outcomes else before
        return None

    def _on_for_statement(self, node: Node) -> Truth:
        name, values = node.child_by_field_name("variable"), node.children_by_field_name("value")
        words = (
            words_of(self, node, values[0].start_byte, values[-1].end_byte) if values else self.variables.listed("@")
        )
        ranges = [(word, _RANGE.fullmatch(word)) for word in words[:_MOST_ROUNDS] if unknown_names(word) != ["@"]]
        each = (str(it) for word, ends in ranges for it in (range(int(ends[1]), int(ends[2]) + 1) if ends else [word]))

        def advance() -> Truth:
            if (word := next(each, None)) is not None and name:
                self.variables.set(text_of(self, name), word)
            return word is not None

        return self._loop(node, advance)

    def _on_c_style_for_statement(self, node: Node) -> Truth:
        ends = [child for child in node.children if child.type in ("((", "))")]
        start, condition, step, *_ = [*text_of(self, node, ends[0].end_byte, ends[-1].start_byte).split(";"), "", ""]
        updates = iter([start])

        def advance() -> Truth:
            self.calculate(next(updates, step))
            return self.calculate(condition)

        return self._loop(node, advance)

    def _on_while_statement(self, node: Node) -> Truth:
        seen: list[tuple[Variables, str]] = []

        def advance() -> Truth:
            state = self.variables.copy(), self.input
            if state in seen:  # it retries, or waits
                return False
            seen[:] = [state]
            truth = self.run_all(node.children_by_field_name("condition"))
            return negated(truth) if node.children[0].type == "until" else truth

        return self._loop(node, advance)

    def _loop(self, node: Node, advance: Step) -> Truth:
        """One that depends on the outside reads options or waits, and is left out."""
        body = node.child_by_field_name("body")
        for _ in range(_MOST_ROUNDS):
            if not (body and advance()):
                break
            try:
                self.run(body)
            except Leave as leave:
                if leave.how == "break":
                    break
                if leave.how != "continue":
                    raise
        return True
