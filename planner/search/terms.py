"""CP-SAT as an `Arithmetic`, so that the estimator's own memory terms and launch rules become constraints.

A term is a constant, plus multiples of variables, plus tables over variables that have few values. Anything that
depends on one such variable alone folds into its table, and enters the model through that variable's Booleans. All
else becomes a product, division, maximum or enforced equality, but only once a constraint really uses it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from ortools.sat.python import cp_model

FEW_VALUES = 64
LARGEST = 2**50  # a petabyte. CP-SAT needs every variable bounded, and the bounds' sums and products within 64 bits
LARGEST_PRODUCT = 2**62

Value: TypeAlias = "Term | int"


class Variable:
    """A solver variable that is created, with its defining constraint, when first needed."""

    def __init__(self, model: cp_model.CpModel, low: int, high: int, values: Iterable[int] | None, define: Any):
        self.model, self.low, self.high, self.define = model, low, max(min(high, LARGEST), low), define
        self.values = tuple(sorted(values)) if values is not None else None
        self._solver_variable: Any = None
        self._literals: list[Any] = []

    @property
    def solver_variable(self) -> Any:
        if self._solver_variable is None:
            if self.values:
                self._solver_variable = self.model.new_int_var_from_domain(cp_model.Domain.from_values(self.values), "")
            else:
                self._solver_variable = self.model.new_int_var(self.low, self.high, "")
            if self.define:
                self.define(self._solver_variable)
        return self._solver_variable

    @property
    def literals(self) -> list[Any]:
        """One Boolean for each value."""
        if not self._literals and self.values:
            variable = self.solver_variable
            if self.values == (0, 1):
                self._literals = [~variable, variable]
            else:
                self._literals = [self.model.new_bool_var("") for _ in self.values]
                self.model.add_exactly_one(self._literals)
                for value, literal in zip(self.values, self._literals, strict=True):
                    self.model.add(variable == value).only_enforce_if(literal)
                    self.model.add(variable != value).only_enforce_if(~literal)
        return self._literals


class Term:
    __slots__ = ("constant", "high", "key", "low", "math", "multiples", "tables")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, math: Solver, constant: int, multiples: dict[Variable, int], tables: dict[Variable, tuple[int, ...]]
    ):
        self.math, self.constant, self.multiples, self.tables = math, constant, multiples, tables
        self.key: object = None
        low = high = constant
        for variable, factor in multiples.items():
            low += factor * (variable.low if factor > 0 else variable.high)
            high += factor * (variable.high if factor > 0 else variable.low)
        self.low = low + sum(map(min, tables.values()))
        self.high = high + sum(map(max, tables.values()))

    def __add__(self, other: Value) -> Value:
        if not isinstance(other, Term):
            return Term(self.math, self.constant + other, self.multiples, self.tables) if other else self
        multiples, tables = dict(self.multiples), dict(self.tables)
        for variable, factor in other.multiples.items():
            multiples[variable] = multiples.get(variable, 0) + factor
        for variable, table in other.tables.items():
            tables[variable] = tuple(map(operator.add, tables[variable], table)) if variable in tables else table
        return self.math.term(self.constant + other.constant, multiples, tables)

    def __mul__(self, other: Value) -> Value:
        if isinstance(other, Term):
            return self.math.product(self, other)
        if other in (0, 1):
            return self if other else 0
        multiples = {variable: factor * other for variable, factor in self.multiples.items()}
        tables = {variable: tuple(value * other for value in table) for variable, table in self.tables.items()}
        return Term(self.math, self.constant * other, multiples, tables)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Value) -> Value:
        return self + other * -1

    def __rsub__(self, other: Value) -> Value:
        return self * -1 + other

    def __floordiv__(self, other: Value) -> Value:
        return self.math.quotient(self, other)

    def __rfloordiv__(self, other: Value) -> Value:
        return self.math.quotient(other, self)

    def __ge__(self, other: Value) -> Value:
        return self.math.within(self - other, 0, None)

    def __gt__(self, other: Value) -> Value:
        return self >= other + 1

    def __le__(self, other: Value) -> Value:
        return self.math.within(other - self, 0, None)

    def __lt__(self, other: Value) -> Value:
        return self <= other - 1

    def __eq__(self, other: Value) -> Value:  # type: ignore[override]
        return self.math.within(self - other, 0, 0)

    def __ne__(self, other: Value) -> Value:  # type: ignore[override]
        return 1 - (self == other)

    def __bool__(self) -> bool:
        raise TypeError("a solver term has no truth value: use Arithmetic.where")


def _bounds(value: Value) -> tuple[int, int]:
    return (value.low, value.high) if isinstance(value, Term) else (value, value)


def _key(value: Value) -> object:
    if not isinstance(value, Term):
        return int(value)
    if value.key is None:
        value.key = value.constant, frozenset(value.multiples.items()), frozenset(value.tables.items())
    return value.key


def _few_values(value: Value) -> set[int] | None:
    if not isinstance(value, Term):
        return {int(value)}
    if value.multiples or len(value.tables) > 1:
        return None
    return {value.constant + entry for entry in next(iter(value.tables.values()))}


class Solver:
    """Truth values are terms that are 0 or 1."""

    def __init__(self) -> None:
        self.model = cp_model.CpModel()
        self._known: dict[object, Value] = {}

    def choice(self, values: Iterable[int]) -> Value:
        """A decision variable."""
        distinct = set(values)
        return self._new(min(distinct), max(distinct), distinct, None)

    def require(self, condition: Value) -> None:
        self.model.add(self.expression(condition) == 1)

    def require_at_most(self, value: Value, limit: int) -> None:
        if _bounds(value)[1] > limit:
            self.model.add(self.expression(value) <= limit)

    def minimum(self, first: Value, second: Value) -> Value:
        return -1 * self.maximum(-1 * first, -1 * second)

    def maximum(self, *values: Value) -> Value:
        kept: list[Value] = []
        for value in values:
            if not any(_bounds(other - value)[0] >= 0 for other in kept):
                kept = [*(other for other in kept if _bounds(value - other)[0] < 0), value]
        if len(kept) == 1:
            return kept[0]
        lows, highs = zip(*map(_bounds, kept), strict=True)
        return self._derive(
            max,
            kept,
            max(lows),
            max(highs),
            lambda to: self.model.add_max_equality(to, list(map(self.expression, kept))),
        )

    def where(self, condition: Value, then: Value, otherwise: Value) -> Value:
        return self.select(condition, {1: then, 0: otherwise})

    def select(self, key: Value, options: Mapping[int, Value]) -> Value:
        possible = _few_values(key) or set(options)
        cases = {case: value for case, value in options.items() if case in possible}
        alike: dict[object, list[int]] = {}
        for case, value in cases.items():
            alike.setdefault(_key(value), []).append(case)
        if len(alike) == 1:
            return next(iter(cases.values()))

        def define(target: Any) -> None:
            for group in alike.values():
                chosen = self._fold(lambda case: int(case in group), [key])  # noqa: B023
                chosen = sum(key == case for case in group) if chosen is None else chosen
                self.model.add(target == self.expression(cases[group[0]])).only_enforce_if(self._literal(chosen))

        def pick(case: int, *values: int) -> int:
            return dict(zip(cases, values, strict=True))[case]

        lows, highs = zip(*map(_bounds, cases.values()), strict=True)
        return self._derive(pick, [key, *cases.values()], min(lows), max(highs), define, tuple(cases))

    def divides(self, divisor: Value, number: Value) -> Value:
        folded = self._fold(lambda divisor, number: int(number % divisor == 0), [divisor, number])
        return number // divisor * divisor == number if folded is None else folded

    def any_of(self, *conditions: Value) -> Value:
        return sum(conditions) >= 1

    def all_of(self, *conditions: Value) -> Value:
        return sum(conditions) >= len(conditions)

    def product(self, first: Term, second: Term) -> Value:
        small, large = sorted((first, second), key=lambda term: term.high)

        def define(target: Any) -> None:
            factors = [self.variable(small), self.variable(large, LARGEST_PRODUCT // max(min(small.high, LARGEST), 1))]
            self.model.add_multiplication_equality(target, factors)

        corners = [one * other for one in _bounds(first) for other in _bounds(second)]
        return self._derive(operator.mul, [small, large], min(corners), max(corners), define)

    def quotient(self, number: Value, divisor: Value) -> Value:
        """Of a number that is never negative."""
        if not isinstance(divisor, Term) and divisor == 1:
            return number
        (least, most), (smallest, largest) = _bounds(number), _bounds(divisor)

        def define(target: Any) -> None:
            self.model.add_division_equality(target, self.variable(number), self.variable(divisor))

        return self._derive(operator.floordiv, [number, divisor], max(least, 0) // largest, most // smallest, define)

    def within(self, value: Value, least: int, most: int | None) -> Value:
        low, high = _bounds(value)
        top = high if most is None else most
        if high < least or low > top:
            return 0
        if least <= low and high <= top:
            return 1

        def define(target: Any) -> None:
            domain, expression = cp_model.Domain(least, min(top, LARGEST_PRODUCT)), self.expression(value)
            self.model.add_linear_expression_in_domain(expression, domain).only_enforce_if(target)
            self.model.add_linear_expression_in_domain(expression, domain.complement()).only_enforce_if(~target)

        return self._derive(lambda number: int(least <= number <= top), [value], 0, 1, define, (least, most))

    def term(self, constant: int, multiples: dict[Variable, int], tables: dict[Variable, tuple[int, ...]]) -> Value:
        flat = [variable for variable, table in tables.items() if min(table) == max(table)]
        constant += sum(tables.pop(variable)[0] for variable in flat)
        multiples = {variable: factor for variable, factor in multiples.items() if factor}
        return Term(self, constant, multiples, tables) if multiples or tables else constant

    def expression(self, value: Value) -> Any:
        if not isinstance(value, Term):
            return cp_model.LinearExpr.constant(int(value))
        constant = value.constant
        parts = [(variable.solver_variable, factor) for variable, factor in value.multiples.items()]
        for variable, table in value.tables.items():
            assert variable.values
            slope = (table[1] - table[0]) // (variable.values[1] - variable.values[0])
            if len({entry - slope * at for entry, at in zip(table, variable.values, strict=True)}) == 1:
                parts.append((variable.solver_variable, slope))
                constant += table[0] - slope * variable.values[0]
            else:
                least = min(table)
                constant += least
                parts += [
                    (bit, entry - least) for bit, entry in zip(variable.literals, table, strict=True) if entry > least
                ]
        return cp_model.LinearExpr.weighted_sum(*zip(*parts, strict=True)) + constant

    def variable(self, value: Value, at_most: int = LARGEST) -> Any:
        """The value as a single solver variable, or a constant."""
        if not isinstance(value, Term):
            return int(value)
        key = ("variable", _key(value), min(at_most, value.high))
        if key not in self._known:
            (variable, table), *_ = (*value.tables.items(), (None, ()))
            if _few_values(value) and variable and variable.values == tuple(value.constant + entry for entry in table):
                self._known[key] = variable.solver_variable
            else:
                defined = Variable(self.model, value.low, min(value.high, at_most), _few_values(value), None)
                self._known[key] = defined.solver_variable
                self.model.add(defined.solver_variable == self.expression(value))
        return self._known[key]

    def _literal(self, condition: Value) -> Any:
        if isinstance(condition, Term) and _few_values(condition):
            ((variable, table),) = condition.tables.items()
            true_at = [index for index, entry in enumerate(table) if entry + condition.constant]
            if len(true_at) == 1:
                return variable.literals[true_at[0]]
            if len(true_at) == len(table) - 1:
                return ~variable.literals[table.index(-condition.constant)]
        return self.variable(condition) if isinstance(condition, Term) else bool(condition)

    def _fold(self, function: Callable[..., int], arguments: list[Value]) -> Value | None:
        """The result as a constant or a table, if the arguments depend on no more than one few-valued variable."""
        terms = [argument for argument in arguments if isinstance(argument, Term)]
        if not terms:
            return function(*arguments)
        variables = {variable for term in terms for variable in term.tables}
        if len(variables) != 1 or any(term.multiples for term in terms):
            return None
        (variable,) = variables
        columns = [
            [argument.constant + entry for entry in argument.tables[variable]]
            if isinstance(argument, Term)
            else [int(argument)] * len(variable.values or ())
            for argument in arguments
        ]
        return self.term(0, {}, {variable: tuple(map(function, *columns))})

    def _derive(
        self, function: Callable[..., int], arguments: list[Value], low: int, high: int, define: Any, tag: object = None
    ) -> Value:
        if (folded := self._fold(function, arguments)) is not None:
            return folded
        key = (function.__name__, tag, *map(_key, arguments))
        if key not in self._known:
            values = {0, 1} if (low, high) == (0, 1) else None
            sets = [_few_values(argument) for argument in arguments]
            if len(sets) == 2 and sets[0] and sets[1] and tag is None:
                values = {function(first, second) for first in sets[0] for second in sets[1]}
                low, high = min(values), max(values)
            self._known[key] = self._new(low, high, values, define)
        return self._known[key]

    def _new(self, low: int, high: int, values: set[int] | None, define: Any) -> Value:
        if low == high:
            return low
        if values and len(values) <= FEW_VALUES and high <= LARGEST:
            variable = Variable(self.model, low, high, values, define)
            return Term(self, 0, {}, {variable: variable.values or ()})
        return Term(self, 0, {Variable(self.model, low, high, None if define else values, define): 1}, {})
