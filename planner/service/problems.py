"""All that is wrong with a job at once, as a form needs it. The job's reader stops at the first fault."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...models.base.errors import InputError
from ...models.inputs.jobs import load_job
from ..importing.imported import dotted

MOST_PROBLEMS = 20
_PRICE = "cluster.price_per_gpu_hour"
# What takes the place of a faulty key that a job cannot do without.
_STAND_INS = {"model": "gpt2", "train.seq_len": 1024, "train.global_batch_size": 1024}


class SeveralInputErrors(InputError):
    """Reads as the first of `errors`."""

    def __init__(self, errors: list[InputError]):
        super().__init__(errors[0].problem, field=errors[0].field, fix=errors[0].fix)
        self.errors = errors


def problems_of(body: Mapping[str, Any], first: InputError) -> list[InputError]:
    """Sets each faulty key aside and reads the job again, until it passes or a fault is of no key that it has."""
    keys, problems = dotted(body), list[InputError]()
    error: InputError | None = first
    for _ in range(MOST_PROBLEMS):
        if not error:
            break
        field = error.field or ""
        if not any(f"{known.field}.".startswith(f"{field}.") for known in problems):
            problems += list(_bad_prices(keys.get(_PRICE)) if field == _PRICE else ()) or [error]
        if (rest := _without(keys, field)) == keys and error.problem == "missing":  # then its section goes
            rest = _without(keys, field.rpartition(".")[0])
        if rest == keys:
            break
        keys, error = rest, _first_problem(rest)
    return problems


def _without(keys: dict[str, Any], field: str) -> dict[str, Any]:
    def is_faulty(key: str) -> bool:
        return f"{field}.".startswith(f"{key}.") or key.startswith(f"{field}.")

    rest = {key: value for key, value in keys.items() if not is_faulty(key)}
    return rest | {key: value for key, value in _STAND_INS.items() if f"{field}.".startswith(f"{key}.")}


def _first_problem(keys: dict[str, Any]) -> InputError | None:
    try:
        load_job(keys, allow_files=False)
    except InputError as error:
        return error
    return None


def _bad_prices(prices: object) -> Iterator[InputError]:
    """Each under its GPU's name."""
    for gpu, price in prices.items() if isinstance(prices, Mapping) else ():
        if error := _first_problem(_STAND_INS | {"cluster.gpu": "H100", _PRICE: price}):
            yield InputError(error.problem, field=f"{_PRICE}.{gpu}", fix=error.fix)
