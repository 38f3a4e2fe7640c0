"""What a Python config would set, worked out from its syntax tree. None of it is run, and nothing is imported.

Literals, arithmetic, assignments and the file's own functions are followed. Any other call stays an `Object` that
remembers its arguments, and what cannot be worked out is a value from outside.
"""

import ast
import operator
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....models.base.errors import InputError
from ....models.base.limits import check_limit
from ..sources import Files, Source, is_unknown, unknown
from .options import Entries, Entry

MAX_STEPS = 30_000
CLASS = "_class"  # the last part of the key that holds an object's name
_DEEPEST_CALL = 12
_DEEPEST_FIELD = 6
_LARGEST_NUMBER = 10**30
_LONGEST_TEXT = 1000
_LONGEST_LIST = 512
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: lambda base, power: base ** min(power, 128),
    ast.USub: operator.neg, ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Is: operator.is_, ast.IsNot: operator.is_not,
}  # fmt: skip
_BUILTINS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "bool": bool, "min": min, "max": max}
_ENVIRONMENT = ("os.environ.get", "os.getenv")
Scope = ChainMap[str, Any]


@dataclass(eq=False)
class Object:
    name: str  # dotted, from its import on
    fields: dict[str, Any] = field(default_factory=dict)  # keyword arguments, and what was assigned since
    arguments: list[Any] | None = None  # None: it was only named
    owner: "Object | None" = None  # whose attribute it is

    @property
    def is_imported(self) -> bool:
        return self.arguments is None and (self.owner is None or self.owner.is_imported)


class Function(NamedTuple):
    node: ast.FunctionDef
    scope: Scope


class Program:
    """`complete` may fill in the fields that a library's call is known to return."""

    def __init__(
        self, source: Source, files: Files, environment: Mapping[str, str], complete: Callable[[Object], None]
    ):
        self.named: list[Object] = []  # all that was called or mentioned, in order
        self._source, self._files, self._environment, self._complete = source, files, environment, complete
        self._steps = self._depth = 0
        self.tree = _parsed(source)
        self.names: Scope = ChainMap({"__name__": "__main__"})
        self._guarded(lambda: self._block(self.tree.body, self.names))

    def functions(self) -> list[str]:
        return [node.name for node in self.tree.body if isinstance(node, ast.FunctionDef)]

    def call(self, name: str) -> Any:
        return self._guarded(lambda: self._called(self.names.get(name, unknown(name)), [], {}))

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except RecursionError:
            raise InputError("this Python is nested too deeply to be read", file=self._source.name) from None

    def _step(self) -> None:
        self._steps += 1
        check_limit(self._steps, MAX_STEPS, "steps in reading a Python config")

    def _block(self, statements: list[ast.stmt], scope: Scope) -> list[Any]:
        """What it returns, as a list of one value or none."""
        for node in statements:
            if returned := self._statement(node, scope):
                return returned
        return []

    def _statement(self, node: ast.stmt, scope: Scope) -> list[Any]:
        self._step()
        match node:
            case ast.Return(value):
                return [value and self._value(value, scope)]
            case ast.Assign(targets, value):
                result = self._value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value), scope), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.FunctionDef():
                scope[node.name] = Function(node, scope)
            case ast.Import(names):
                scope.update({it.asname or it.name.split(".")[0]: Object(it.name) for it in names})
            case ast.ImportFrom(module, names):
                scope.update({it.asname or it.name: Object(f"{module}.{it.name}") for it in names})
            case ast.If(test, body, orelse) if (truth := _truth(self._value(test, scope))) is not None:
                return self._block(body if truth else orelse, scope)
            case ast.With(body=body) | ast.Try(body=body):
                return self._block(body, scope)
            case ast.If() | ast.For() | ast.While() | ast.Match():  # whatever it may set is not known any more
                for inner in ast.walk(node):
                    self._step()
                    if isinstance(inner, ast.Name | ast.Attribute) and isinstance(inner.ctx, ast.Store):
                        self._assign(inner, unknown(f"(what line {inner.lineno} may set)"), scope)
        return []

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Attribute(owner, name) if isinstance(it := self._value(owner, scope), Object):
                it.fields[name] = value
            case ast.Tuple(parts):
                values = value if isinstance(value, list) and len(value) == len(parts) else None
                for index, part in enumerate(parts):
                    self._assign(part, values[index] if values else _outside(part), scope)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self._step()
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._mentioned(scope[name] if name in scope else Object(name))
            case ast.Attribute(owner, name) if isinstance(it := self._value(owner, scope), Object):
                return self._mentioned(it.fields.setdefault(name, Object(f"{it.name}.{name}", owner=it)))
            case ast.List(parts) | ast.Tuple(parts):
                return [self._value(part, scope) for part in parts]
            case ast.Dict(keys, values):
                pairs = [
                    (key and self._value(key, scope), self._value(it, scope))
                    for key, it in zip(keys, values, strict=True)
                ]
                return {key: value for key, value in pairs if isinstance(key, str)}
            case ast.Call():
                return self._call(node, scope)
            case ast.IfExp(test, body, orelse) if (truth := _truth(self._value(test, scope))) is not None:
                return self._value(body if truth else orelse, scope)
            case ast.BoolOp(op, parts):
                for part in parts:
                    if _truth(value := self._value(part, scope)) in (None, isinstance(op, ast.Or)):
                        break
                return value
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _applied(_OPERATORS[type(op)], [self._value(left, scope), self._value(right, scope)], node)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _applied(_OPERATORS[type(op)], [self._value(operand, scope)], node)
        return _outside(node)

    def _mentioned(self, value: Any) -> Any:
        if isinstance(value, Object) and value.is_imported:
            self.named.append(value)
        return value

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        callee = self._value(node.func, scope)
        arguments = [self._value(each, scope) for each in node.args]
        keywords: dict[str, Any] = {}
        for each in node.keywords:
            value = self._value(each.value, scope)
            keywords |= {each.arg: value} if each.arg else value if isinstance(value, dict) else {}
        name = callee.name if isinstance(callee, Object) else ""
        if name in _BUILTINS and arguments:
            passes = len(arguments) == 1 and isinstance(arguments[0], Object)
            return arguments[0] if passes else _applied(_BUILTINS[name], arguments, node)
        if name in _ENVIRONMENT and arguments and isinstance(arguments[0], str):
            return self._environment.get(arguments[0], arguments[1] if len(arguments) > 1 else None)
        if name == "dict":
            return keywords
        if name == "dataclasses.replace" and arguments and isinstance(old := arguments[0], Object):
            return Object(old.name, old.fields | keywords, old.arguments)
        return self._called(self._imported(callee), arguments, keywords)

    def _imported(self, callee: Any) -> Any:
        """A function of another file is followed if that file was given."""
        if not (isinstance(callee, Object) and callee.is_imported and "." in callee.name):
            return callee
        module, _, name = callee.name.rpartition(".")
        source = self._files.find(f"{module.replace('.', '/')}.py", None)
        if source is None or source.name == self._source.name or self._depth >= _DEEPEST_CALL:
            return callee
        self._depth += 1
        self._block(_parsed(source).body, scope := ChainMap[str, Any]({"__name__": module}))
        self._depth -= 1
        return scope.get(name, callee)

    def _called(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, Object):
            self.named.append(made := Object(callee.name, keywords, arguments))
            self._complete(made)
            return made
        if not isinstance(callee, Function) or self._depth >= _DEEPEST_CALL:
            return unknown("(a call)")
        signature = callee.node.args
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        only_named = [each.arg for each in signature.kwonlyargs]
        defaults = [*zip(reversed(names), reversed(signature.defaults), strict=False)]
        defaults += zip(only_named, signature.kw_defaults, strict=True)  # type: ignore[arg-type]
        self._depth += 1
        bound = {name: unknown(name) for name in (*names, *only_named)}
        bound |= {name: self._value(default, callee.scope) for name, default in defaults if default}
        bound |= dict(zip(names, arguments, strict=False)) | keywords
        returned = self._block(callee.node.body, callee.scope.new_child(bound))
        self._depth -= 1
        return returned[0] if returned else None


def entries_of_object(root: Object) -> Entries:
    entries: Entries = {}
    seen = set()

    def add(key: str, value: Any, holder: object) -> None:
        if not isinstance(value, Object | dict):
            entries[key] = Entry(_plain(value), key)
        elif key.count(".") < _DEEPEST_FIELD and (id(value), key.count(".")) not in seen:
            seen.add((id(value), key.count(".")))
            if isinstance(value, Object) and value.arguments is not None:
                entries[f"{key}.{CLASS}".lstrip(".")] = Entry(value.name, key)
                if key and not _is_instance(value):  # so that it is not taken for an absent setting
                    entries[key] = Entry(unknown(f"({value.name}())"), key)
            elif isinstance(value, Object) and not value.fields and value.owner is not holder:  # else only looked at
                entries[key] = Entry(_plain(value), key)
            for name, inner in (value.fields if isinstance(value, Object) else value).items():
                add(f"{key}.{name.lower()}".lstrip("."), inner, value)

    add("", root, None)
    return entries


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Object):
        return value.name if value.is_imported or value.arguments is not None else unknown(value.name)
    if isinstance(value, list) and depth < 2:
        return [_plain(each, depth + 1) for each in value[:_LONGEST_LIST]]
    return value if isinstance(value, str | int | float | None) else unknown("(an object)")


def _parsed(source: Source) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.text)
    except SyntaxError as error:
        raise InputError(f"not valid Python at line {error.lineno}: {error.msg}", file=source.name) from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError("not valid Python, or nested too deeply", file=source.name) from None


def _outside(node: ast.expr) -> str:
    return unknown(f"(the value on line {getattr(node, 'lineno', '?')})")


def _is_instance(value: Object) -> bool:
    """Of a class, by its capital. What a function returns could be anything."""
    return value.arguments is not None and value.name.rpartition(".")[2][:1].isupper()


def _truth(value: Any) -> bool | None:
    if isinstance(value, Object):
        return _is_instance(value) or None
    return None if is_unknown(value) else bool(value)


def _applied(function: Callable[..., Any], values: list[Any], node: ast.expr) -> Any:
    """Only on plain values, and never so that one could grow without bound."""
    if function in (operator.is_, operator.is_not) and None not in map(_truth, values):
        return function(*values)
    if isinstance(values[0], list) and function in (operator.add, operator.mul):
        first, second = values
        fits = (
            isinstance(second, int) and max(len(first), 1) * abs(second) <= _LONGEST_LIST and function is operator.mul
        )
        joins = isinstance(second, list) and len(first) + len(second) <= _LONGEST_LIST and function is operator.add
        return function(first, second) if fits or joins else _outside(node)
    texts = [value for value in values if isinstance(value, str)]
    if not all(isinstance(value, str | int | float | None) for value in values) or any(map(is_unknown, texts)):
        return _outside(node)
    if (texts and function in (operator.mul, operator.mod)) or sum(map(len, texts)) > _LONGEST_TEXT:
        return _outside(node)
    try:
        result = function(*values)
        return result if isinstance(result, str) or abs(result) < _LARGEST_NUMBER else _outside(node)
    except (TypeError, ValueError, ArithmeticError):
        return _outside(node)
