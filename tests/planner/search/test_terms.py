"""Random formulas as solver terms, against the same formulas on integers."""

import operator
import random
from itertools import product

import pytest
from ortools.sat.python import cp_model

from meshplan.models.base.arithmetic import SCALARS, ceil_div
from meshplan.planner.search.terms import Solver

DOMAINS = [(1, 2, 4, 8), (1, 3, 6), (0, 1), (2, 3, 96, 1000)]


def formula(seed, math, variables):
    """Never negative, like the memory terms."""
    draw = random.Random(seed)

    def truth(depth):
        kind, first, second = draw.randrange(8), value(depth), value(depth)
        if kind < 5:
            return (operator.ge, operator.gt, operator.le, operator.eq, operator.ne)[kind](first, second)
        if kind == 5:
            return math.divides(first + 1, second)
        return (math.any_of, math.all_of)[kind - 6](first >= second, truth(0))

    def value(depth):
        kind = draw.randrange(10)
        if depth == 0:
            return draw.choice(variables) if kind < 7 else draw.choice([0, 1, 2, 7, 24])
        first, second = value(depth - 1), value(draw.randrange(depth))
        return [
            lambda: first + second,
            lambda: first * second,
            lambda: first // (second + 1),
            lambda: ceil_div(first, second + 1),
            lambda: math.minimum(first, second),
            lambda: math.maximum(first, second, value(0)),
            lambda: math.maximum(first - second, 0),
            lambda: math.where(truth(depth - 1), first, second),
            lambda: math.select(variables[1], {1: first, 3: second, 6: value(0)}),
            lambda: 1000 * first + 3 * second,
        ][kind]()

    return value(3)


class Solutions(cp_model.CpSolverSolutionCallback):
    def __init__(self, expressions):
        super().__init__()
        self.expressions, self.rows = expressions, []

    def on_solution_callback(self):
        self.rows.append(tuple(map(self.value, self.expressions)))


@pytest.mark.parametrize("first_seed", range(0, 200, 40))
def test_terms_equal_integer_arithmetic(first_seed):
    seeds = range(first_seed, first_seed + 40)
    math = Solver()
    variables = [math.choice(values) for values in DOMAINS]
    solutions = Solutions(
        [math.expression(term) for term in (*variables, *(formula(s, math, variables) for s in seeds))]
    )
    solver = cp_model.CpSolver()
    solver.parameters.enumerate_all_solutions, solver.parameters.num_workers = True, 1
    solver.parameters.cp_model_presolve, solver.parameters.linearization_level = False, 0
    solver.solve(math.model, solutions)
    expected = [(*values, *(formula(seed, SCALARS, values) for seed in seeds)) for values in product(*DOMAINS)]
    assert sorted(solutions.rows) == expected


def test_a_term_cannot_steer_an_if():
    with pytest.raises(TypeError, match="no truth value"):
        bool(Solver().choice([1, 2]) == 1)
