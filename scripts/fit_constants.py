"""Fit the cost model to the built-in measured runs, and report its error with each source left out.

    python scripts/fit_constants.py [--write]

It fits the time constants, the memory constants, and how much sites differ. A source that is left out is predicted with
all three worked out again from the others. `--write` stores them; `scripts/accuracy_page.py` then refreshes the docs.
"""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, replace

from fitting.cases import Case, load_cases, sources_of
from fitting.memory import fit_memory
from fitting.reranking import Sweeps
from fitting.spreads import evidence_of, learn_spread
from fitting.times import Fit, Tangent, constants_at, constants_left_out, fit_times, tangent_at

from meshplan.models.catalogue.fitted import FITTED_PATH, VALIDATED_PATH
from meshplan.models.estimates import validity
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.workload.constants import Constants
from meshplan.models.workload.site_spread import SiteSpread
from meshplan.planner.validation.score import Prediction, by_source, prediction_of, score


def site_spreads(
    timed: list[Case], fit: Fit, tangent: Tangent, left_out: dict, slack: float
) -> tuple[SiteSpread, dict[str, SiteSpread]]:
    """From all the sources, and by source from the others."""
    sources, evidence = sources_of(timed), {}
    for source, site in fit.sites.items():
        own = Tangent(*(part[sources == source] for part in tangent))
        cases = [case for case in timed if case.run.source == source]
        evidence[source] = evidence_of(cases, own, site, left_out[source] - fit.constants)
    stepped = [case for case in timed if case.run.measured.step_time_s]
    sweeps = Sweeps(stepped, {source: constants_at(logs) for source, logs in left_out.items()})

    def without(source: str | None) -> SiteSpread:
        return sweeps.tuned(learn_spread([own for name, own in evidence.items() if name != source], slack), source)

    return without(None), {source: without(source) for source in evidence}


def predicted(case: Case, constants: Constants, spread: SiteSpread) -> Prediction:
    workload = replace(case.workload, constants=constants, validated=replace(case.workload.validated, sites=spread))
    return prediction_of(case.run, estimate_layout(workload, case.layout))


def summary(cases: list[Case], predictions: list[Prediction]) -> dict:
    def figures(some: list[Prediction]) -> dict:
        return {name: round(value, 2) for name, value in score(some) if value is not None}

    ordinary = {case.run.id for case in cases if case.is_ordinary}
    return {
        "all": figures(predictions),
        "tuned": figures([each for each in predictions if each.run.id not in ordinary]),
        "ordinary": figures([each for each in predictions if each.run.id in ordinary]),
        "by_source": {source: figures(own) for source, own in by_source(predictions).items()},
    }


def covered(timed: list[Case]) -> dict:
    seen = [validity.categories(case.workload, case.layout) for case in timed]
    extents = [validity.extents(case.workload, case.layout) for case in timed]
    techniques = sorted({name for case in timed for name in validity.techniques(case.workload)})
    return {
        "seen": {name: sorted({values[name] for values in seen}) for name in seen[0]} | {"technique": techniques},
        "largest": {name: max(values[name] for values in extents) for name in extents[0]},
    }


def rounded(values: Mapping) -> dict:
    return {name: rounded(value) if isinstance(value, dict) else round(value, 3) for name, value in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true", help="store the result in the package")
    arguments = parser.parse_args()

    cases = load_cases()
    timed = [case for case in cases if case.measured_s]
    fit = fit_times(timed)
    tangent, memory = tangent_at(timed, fit), fit_memory(cases, constants_at(fit.constants))
    left_out = constants_left_out(timed, fit, tangent)
    spread, spreads = site_spreads(timed, fit, tangent, left_out, memory.allocator_slack)
    unseen = [
        predicted(case, constants_at(left_out[case.run.source]), spreads[case.run.source])._replace(fits=fits)
        for case, fits in zip(cases, memory.fits_left_out.tolist(), strict=True)
    ]
    document = {"sites": rounded(asdict(spread)), **covered(timed), "left_out": summary(cases, unseen)}
    fitted = summary(cases, [predicted(case, memory.constants, spread) for case in cases])
    print(json.dumps(asdict(memory.constants)), json.dumps(document["sites"]), sep="\n")
    for name, report in (("fitted", fitted), ("left out", document["left_out"])):
        print(*(f"{name}, {part}: {json.dumps(report[part])}" for part in ("all", "tuned", "ordinary")), sep="\n")
    if arguments.write:
        FITTED_PATH.write_text(json.dumps(asdict(memory.constants), indent=2) + "\n")
        VALIDATED_PATH.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
