"""The fit of the constants, on made-up runs whose true constants and sites are known."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from meshplan.models.workload.site_spread import SITE_FACTORS

NETWORK = SITE_FACTORS.index("scaleout")


@pytest.fixture
def fitting(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts")
    return SimpleNamespace(**{name: importlib.import_module(f"fitting.{name}") for name in ("times", "spreads")})


def made_up_cases(sources, runs):
    model = SimpleNamespace(model=SimpleNamespace(experts=None))
    return [
        SimpleNamespace(run=SimpleNamespace(source=f"s{source}", group=None, id=f"{source}-{run}"), workload=model)
        for source in range(sources)
        for run in range(runs)
    ]


def test_one_odd_cluster_does_not_bend_a_constant(fitting):
    times, cases = fitting.times, made_up_cases(6, 8)
    constant = [field.name for field in times.TIME_FIELDS].index("scaleout_slowdown")
    shares = np.tile(np.linspace(0.1, 0.8, 8), 6)
    slopes = np.zeros((len(cases), times.CONSTANTS + times.FACTORS))
    slopes[:, constant] = slopes[:, times.CONSTANTS + NETWORK] = shares
    slower = np.repeat([0.2] * 5 + [1.5], 8)
    fit = times.Fit(times.PRIOR, {case.run.source: np.zeros(times.FACTORS) for case in cases})
    for _ in range(3):
        moved = fit.constants[constant] - times.PRIOR[constant]
        own = np.array([fit.sites[case.run.source][NETWORK] for case in cases])
        fit = times.improved(cases, fit, times.Tangent(shares * (moved + own - slower), slopes), 1.0)
    assert 0.08 < fit.constants[constant] - times.PRIOR[constant] < 0.26  # the mean over the sources is 0.42
    assert fit.sites["s5"][NETWORK] > 1.1


def test_the_spread_over_sites_is_recovered(fitting):
    times, random, cases = fitting.times, np.random.default_rng(0), made_up_cases(1, 30)
    true, evidence = np.array([0.1, 0.1, 0.4, 0.3, 0.3, 1.2, 0.6]), []
    for _ in range(150):
        site, slopes = random.normal(0, true), random.dirichlet(np.full(times.FACTORS, 0.3), len(cases))
        noise = random.logistic(0, 0.04 * 3**0.5 / np.pi, len(cases))
        tangent = times.Tangent(noise, np.hstack([np.zeros((len(cases), times.CONSTANTS)), slopes]))
        evidence.append(fitting.spreads.evidence_of(cases, tangent, site, np.zeros(times.CONSTANTS)))
    evidence[0].is_moe[:] = True
    learnt = fitting.spreads.learn_spread(evidence, 0.0)
    assert np.sqrt(learnt.covariance().diagonal()) == pytest.approx(true, rel=0.1, abs=0.03)
    assert learnt.dense_run == pytest.approx(0.04, rel=0.35)
