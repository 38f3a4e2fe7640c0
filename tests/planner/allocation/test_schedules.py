"""The solver, the clashes and the remedies, against brute force on small made-up problems."""

import random
from dataclasses import replace
from functools import cache
from itertools import count, permutations, product

import pytest

from meshplan.models.catalogue import find_gpu
from meshplan.models.jobs.fleet import Pool
from meshplan.planner.allocation import clashes, solver
from meshplan.planner.allocation.problem import Option, Problem, first_come, makespan_days, spend, worthwhile
from meshplan.planner.allocation.sizes import sizes_in

SECONDS = 60  # never reached
DAY = 0.37  # lengths are whole multiples of it, which the solver does not know


def made_up(seed, jobs=4, tight=False):
    dice, capacities = random.Random(seed), (4, 3)

    def option(pool):
        gpus, days = dice.randint(1, capacities[pool]), DAY * dice.randint(1, 6)
        return Option(pool, gpus, days, gpus * days * (1 + pool))

    options = [list({option(dice.randrange(2)) for _ in range(2)}) for _ in range(jobs)]
    quickest = [min(option.days for option in each) for each in options]
    deadlines = {
        job: quickest[job] + DAY * (dice.randint(0, 3 if tight else 8) + 0.5)
        for job in dice.sample(range(jobs), 2 + tight)
    }
    order = [tuple(sorted(dice.sample(range(jobs), 2), reverse=seed % 2))]
    cheapest = sum(min(option.spend for option in each) for each in options)
    return Problem(capacities, options, deadlines, order, cheapest * (1.11 if tight else 1.27) if seed % 3 else None)


def brute_force(problem):
    """The makespan and spend of every schedule that meets the demands and in which no job could start sooner."""
    found = set()
    for options, turns in product(product(*problem.options), permutations(range(len(problem.options)))):
        total = sum(option.spend for option in options)
        if total > (problem.max_spend or total) or any(turns.index(a) > turns.index(b) for a, b in problem.order):
            continue
        free, ends = [[gpus] * 40 for gpus in problem.capacities], {}
        for job in turns:
            (pool, gpus, days, _), ready = options[job], max((ends[a] for a, b in problem.order if b == job), default=0)
            length = round(days / DAY)
            start = next(day for day in count(ready) if min(free[pool][day : day + length]) >= gpus)
            ends[job] = start + length
            free[pool][start : ends[job]] = [left - gpus for left in free[pool][start : ends[job]]]
        if all(ends[job] * DAY <= days for job, days in problem.deadlines.items()):
            found.add((round(max(ends.values()) * DAY, 9), round(total, 9)))
    return found


def assert_can_run(problem, schedule):
    for job, slot in enumerate(schedule):
        assert slot.option in problem.options[job] and slot.start_day >= 0
        running = [other.option for other in schedule if other.start_day <= slot.start_day < other.end_day]
        pool = slot.option.pool
        assert sum(option.num_gpus for option in running if option.pool == pool) <= problem.capacities[pool]
    assert all(schedule[earlier].end_day <= schedule[later].start_day for earlier, later in problem.order)


@cache
def infeasible():
    return [problem for seed in range(24) if not brute_force(problem := made_up(seed, tight=True))]


@pytest.mark.parametrize("seed", range(16))
def test_the_schedule_is_the_best_by_its_objective_and_then_by_the_other(seed):
    problem = made_up(seed)
    possible = brute_force(problem)
    for objective, way in (("makespan", 1), ("cost", -1)):
        status, schedule, gap = solver.best_schedule(problem, objective, SECONDS)
        assert status == ("proven" if possible else "infeasible")
        if possible:
            assert_can_run(problem, schedule)
            assert all(schedule[job].end_day <= days for job, days in problem.deadlines.items())
            best = min(possible, key=lambda pair: pair[::way])
            assert (makespan_days(schedule), spend(schedule), gap) == pytest.approx((*best, 0))


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_schedule_cut_short_can_run_and_its_gap_holds(seconds):
    problem = replace(made_up(3, jobs=5), deadlines={})
    _, schedule, gap = solver.best_schedule(problem, "makespan", seconds)
    assert_can_run(problem, schedule)
    assert makespan_days(schedule) * (1 - gap) <= min(brute_force(problem))[0] + 1e-9


@pytest.mark.parametrize("seed", [0, 3, 6, 9])
def test_the_bound_by_bisection_nears_the_optimum_and_never_passes_it(seed):
    problem = replace(made_up(seed), deadlines={})
    search, (best_days, _) = solver._Search(problem, "makespan", 10 * SECONDS), min(brute_force(problem))
    search.shorten()
    search.raise_the_bound()
    assert_can_run(problem, search.best)
    assert 0.99 * best_days < search.least <= best_days == pytest.approx(makespan_days(search.best))


def test_first_come_first_served_keeps_capacity_and_order_among_many_jobs():
    problem = made_up(1, jobs=60)
    assert_can_run(problem, first_come(problem))


@pytest.mark.slow
def test_a_clash_cannot_be_met_and_needs_each_of_its_demands():
    def only(problem, demands):
        deadlines = {job: problem.deadlines[job] for job, earlier in demands if job is not None and earlier is None}
        order = [(earlier, job) for job, earlier in demands if earlier is not None]
        return Problem(
            problem.capacities,
            problem.options,
            deadlines,
            order,
            problem.max_spend if (None, None) in demands else None,
        )

    found = [(problem, clashes.clashing(problem, 10 * SECONDS)) for problem in infeasible()]
    assert max(len(clash) for _, clash in found) >= 3
    for problem, clash in found:
        assert not brute_force(only(problem, clash))
        assert all(brute_force(only(problem, set(clash) - {demand})) for demand in clash)


@pytest.mark.slow
def test_each_remedy_works_and_less_would_not():
    def later(problem, days):
        return replace(problem, deadlines={job: due + days.get(job, 0) for job, due in problem.deadlines.items()})

    kinds = set()
    for problem in infeasible():
        if days := clashes.more_days(problem, [], SECONDS):
            kinds.add("days")
            assert brute_force(later(problem, days))
            assert not brute_force(later(problem, dict.fromkeys(problem.deadlines, max(days.values()) - DAY / 4)))
        if cost := clashes.more_cost(problem, SECONDS):
            kinds.add("cost")
            assert brute_force(replace(problem, max_spend=problem.max_spend + cost))
            assert not brute_force(replace(problem, max_spend=problem.max_spend + 0.98 * cost))
        if gpus := solver.fewest_gpus(replace(problem, capacities=(16, 3)), 0, 1, SECONDS):
            kinds.add("gpus")
            assert brute_force(replace(problem, capacities=(gpus, 3)))
            assert not brute_force(replace(problem, capacities=(gpus - 1, 3)))
    assert kinds == {"days", "cost", "gpus"}


def test_a_deadline_may_be_met_exactly():
    problem = Problem([8], [[Option(0, 8, 1 / 3, 1)], [Option(0, 8, 1 / 7, 1)]], {1: 1 / 3 + 1 / 7}, [(0, 1)])
    assert solver.best_schedule(problem, "makespan", SECONDS).status == "proven"


def test_minutes_and_centuries_share_a_schedule():
    options = [[Option(0, 1, 4e5, 1e7), Option(0, 2**20, 3.0, 1e8)], [Option(0, 2**20, 1e-3, 1e4)]]
    status, schedule, _ = solver.best_schedule(Problem([2**20], options, {1: 2e-3}), "cost", SECONDS)
    assert (status, schedule[1].start_day, schedule[0].option.num_gpus) == ("proven", 0, 1)


def test_more_gpus_that_are_no_faster_are_no_option():
    slow, quick, idle, elsewhere = Option(0, 8, 9, 1), Option(0, 16, 5, 1), Option(0, 32, 5, 1), Option(1, 64, 20, 1)
    assert worthwhile([idle, elsewhere, quick, slow]) == [slow, quick, elsewhere]


@pytest.mark.parametrize(
    ("gpu", "most", "sizes"),
    [("h100", 40, [1, 2, 4, 8, 16, 32]), ("h100", 3, [1, 2]), ("gb200", 300, [1, 2, 4, 8, 24, 72, 144, 288])],
)
def test_sizes_tile_the_scale_up_domain(gpu, most, sizes):
    assert sizes_in(Pool(name=gpu, gpu=find_gpu(gpu), num_gpus=most, price_per_gpu_hour=None), most) == sizes
