"""Errors as answers. None repeats the request's body."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ...models.base.errors import InputError, MeshplanError
from ...models.base.values import Frozen
from ...storage.errors import NotFoundError
from ..importing.imported import IncompleteError
from .problems import SeveralInputErrors
from .workers import QueueFullError

RETRY_AFTER_S = 2


class Refusal(Frozen):
    detail: str


class FieldProblem(Frozen):
    field: str  # dotted, as in a job file; empty for the body as a whole
    loc: tuple[str | int, ...]
    msg: str


class BadInput(Frozen):
    detail: tuple[FieldProblem, ...]


_MEANINGS = {
    401: "The token is missing or wrong.",
    404: "There is no such record.",
    413: "The body is over 1 MiB.",
    422: "Bad input: each problem names its field.",
    429: "The queue of searches is full. Try again after `Retry-After` seconds.",
    503: "The database or a worker failed.",
}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": BadInput if code == 422 else Refusal, "description": _MEANINGS[code]} for code in statuses}


def refusal(status: int, detail: Any, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII, because a message may quote text that UTF-8 cannot hold, such as a lone surrogate.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(MeshplanError)
    async def _ours(request: Request, error: MeshplanError) -> Response:
        if isinstance(error, NotFoundError):
            return refusal(404, error.problem)
        if isinstance(error, IncompleteError):  # one problem for each key, so that a form can ask for them
            problems = [_problem(["body", "job", *key.split(".")], str(error)) for key in error.missing]
            return refusal(422, problems)
        if isinstance(error, InputError):
            errors = error.errors if isinstance(error, SeveralInputErrors) else [error]
            return refusal(422, [_input_problem(each, request) for each in errors])
        if isinstance(error, QueueFullError):
            return refusal(429, str(error), {"Retry-After": str(RETRY_AFTER_S)})
        return refusal(503, str(error))

    @app.exception_handler(RequestValidationError)
    async def _invalid(request: Request, error: RequestValidationError) -> Response:
        return refusal(422, [_validation_problem(problem) for problem in error.errors()])

    @app.exception_handler(HTTPException)
    async def _http(request: Request, error: HTTPException) -> Response:
        if error.status_code == 400:  # FastAPI's word for a body that is not UTF-8, or is nested too deeply
            return refusal(422, [_problem(["body"], "the body cannot be read as JSON")])
        return refusal(error.status_code, error.detail, error.headers)


def _problem(location: Sequence[str | int], message: str) -> dict[str, Any]:
    return {"field": ".".join(map(str, location[1:])), "loc": location, "msg": message}


def _input_problem(error: InputError, request: Request) -> dict[str, Any]:
    source = "query" if error.field in request.query_params else "body"
    message = f"{error.problem.rstrip('.')}. {error.fix}" if error.fix else error.problem
    return _problem([source, *(error.field.split(".") if error.field else ())], message)


def _validation_problem(problem: Mapping[str, Any]) -> dict[str, Any]:
    if problem["type"] == "json_invalid":
        return _problem(["body"], f"the body is not JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}")
    if isinstance(problem.get("input"), bytes):
        return _problem(["body"], "send the body as JSON, with Content-Type: application/json")
    return _problem(problem["loc"], problem["msg"])
