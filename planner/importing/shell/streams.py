"""A script's commands with their redirections and pipes. What a command does is left to a subclass."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence

from tree_sitter import Node

from ..sources import undecided, unknown_names
from .conditions import Truth
from .flow import Flow
from .variables import Variables
from .words import text_of, words_of


class Streams(Flow):
    @abstractmethod
    def command(self, words: list[str]) -> Truth: ...

    @abstractmethod
    def write_file(self, path: str, text: str, appends: bool) -> None: ...

    def _on_command(self, node: Node, further: Sequence[str] = ()) -> Truth:
        settings = [child for child in node.children if child.type == "variable_assignment"]
        redirects = node.children_by_field_name("redirect")
        words: list[str] = []
        start = settings[-1].end_byte if settings else node.start_byte
        for redirect in redirects:
            words, start = words + words_of(self, node, start, max(start, redirect.start_byte)), redirect.end_byte
        words += [*words_of(self, node, start, node.end_byte), *further]
        before = self.variables.copy() if settings and words else None
        self.run_all(settings)
        names = {text_of(self, setting.children[0]) for setting in settings} if before else set()
        self.variables.exported |= names
        try:
            return self._redirected(redirects, lambda _: self.command(words) if words else True)
        finally:
            if before:
                self.restore(before, names)

    def restore(self, before: Variables, names: set[str]) -> None:
        self.variables.exported -= names - before.exported
        for name in names:
            self.variables.values.pop(name, None)
            self.variables.values.update({name: before.values[name]} if name in before.values else {})

    def _on_redirected_statement(self, node: Node) -> Truth:
        body = node.child_by_field_name("body")

        def run_body(further: list[str]) -> Truth:
            if body is None:
                return True
            return self._on_command(body, further) if body.type == "command" else self.run(body)

        redirects = node.children_by_field_name("redirect")
        after = [part for each in redirects for part in each.named_children if each.type == "heredoc_redirect"]
        with self.captured() as output:
            status = self._redirected(redirects, run_body)
        if piped := [part for part in after if part.type == "pipeline"]:  # the grammar keeps these in the here-document
            return self._piped(piped[0].named_children, "".join(output))
        self.output += output
        return self.run_all([each for part in redirects for each in part.children_by_field_name("right")]) and status

    def _redirected(self, redirects: Sequence[Node], body: Callable[[list[str]], Truth]) -> Truth:
        outer, target, further = self.input, None, list[str]()
        for redirect in [each for top in redirects for each in (top, *top.children_by_field_name("redirect"))]:
            sign = next((child.type for child in redirect.children if not child.is_named), "")
            if redirect.type == "heredoc_redirect":
                self.input = self._here_document(redirect)
            elif redirect.type == "herestring_redirect":
                self.input = text_of(self, redirect.children[-1]) + "\n"
            elif places := redirect.children_by_field_name("destination"):
                path = text_of(self, places[0])
                further += words_of(self, redirect, places[0].end_byte)  # arguments may follow a redirection
                if sign == "<":
                    self.input = path + "\n" if places[0].type == "process_substitution" else self.read_file(path)
                elif sign in (">", ">>", "&>") and not redirect.child_by_field_name("descriptor"):
                    target = path, sign == ">>"
        try:
            if target is None:
                return body(further)
            with self.captured() as output:
                status = body(further)
            self.write_file(target[0], "".join(output), target[1])
            return status
        finally:
            self.input = outer

    def _here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        if not ((body := parts.get("heredoc_body")) and (start := parts.get("heredoc_start"))):
            return ""
        if re.search(rb"""['"\\]""", self.code[start.start_byte : start.end_byte]):
            return self.code[body.start_byte : body.end_byte].decode(errors="replace")
        return text_of(self, body, quoted=True)

    def _on_pipeline(self, node: Node) -> Truth:
        return self._piped(node.named_children, self.input)

    def _piped(self, stages: Sequence[Node], text: str) -> Truth:
        outer, status = self.input, None
        for stage in stages:
            self.input = text
            with self.captured() as output, self.subshell():
                status = self.run(stage)
            text = "".join(output)
        self.input = outer
        self.output.append(text)
        return status

    def unknown_output(self, name: str) -> None:
        program = re.sub(r"[^\w.-]", "", name)[:40]
        cause = next(iter(unknown_names(self.input)), f"({program})")
        self.output.append(undecided(cause))
