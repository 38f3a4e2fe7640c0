"""From a script's text to its tree."""

import re
import time
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ....models.base.errors import InputError
from ....models.base.limits import check_limit
from ....models.files.text import without_colours
from ..sources import undecided

MAX_PIPES = 1000  # the grammar takes memory by the square of a pipeline's length
MAX_PARSING_CPU_S = 2  # and time by the square of some runs of errors. A script takes milliseconds
_CHUNK_BYTES = 512
_PIPE = re.compile(rb"(?<!\|)\|(?!\|)")
_FENCED = re.compile(r"^```\w*+ *+\n(.*?)^```", re.MULTILINE | re.DOTALL)
_QUOTED_COMMENT = re.compile(r"` *+#[^`\n]*+`")
_PLACEHOLDER = re.compile(r"(?<![<\w])<[A-Za-z][\w ./-]{0,80}+(?<! )>")
_TYPOGRAPHY = {0xA0: " ", 0x202F: " ", 0x200B: "", 0x201C: '"', 0x201D: '"', 0x2018: "'", 0x2019: "'"}


@cache
def _bash() -> Language:
    return Language(tree_sitter_bash.language())


def parse(code: bytes) -> Node:
    check_limit(len(_PIPE.findall(code)), MAX_PIPES, "pipes in a script")
    deadline_s = time.thread_time() + MAX_PARSING_CPU_S
    tree = Parser(_bash()).parse(lambda at, _: code[at : at + _CHUNK_BYTES] if time.thread_time() < deadline_s else b"")
    if time.thread_time() >= deadline_s:
        raise InputError("this was read as a shell script, and cannot be parsed as one", fix="Check it with bash -n.")
    return tree.root_node


def as_meant(text: str) -> str:
    """Undoes what pasting does: Markdown, a prompt, blanks after a backslash, typography and <placeholders>."""
    if "<<" not in text.partition("```")[0]:
        text = "".join(_FENCED.findall(text)) or text
    text = _QUOTED_COMMENT.sub("", without_colours(text))  # the grammar takes it to the end of its line
    text = _PLACEHOLDER.sub(undecided("(placeholder)"), text).translate(_TYPOGRAPHY)
    return re.sub(r"(?m)^\$ ", "", re.sub(r"\\[ \t]++\n", "\\\\\n", text))


def first_error_line(node: Node) -> int | None:
    while not (node.is_error or node.is_missing):
        if (inner := next((child for child in node.children if child.has_error), None)) is None:
            return None
        node = inner
    return node.start_point.row + 1
