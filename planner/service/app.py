"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from ... import __version__
from ...models.base.values import Frozen
from .context import Context
from .errors import add_error_handlers, documented
from .guard import Guard, refuse_doubtful_json
from .legacy import routes as legacy
from .routes import allocations, catalogues, checks, cost_tables, estimates, imports, plans, searches, sweeps, trials
from .routes.jobs import NOTES_HEADER
from .settings import Settings

PAGE_FOLDER = Path(__file__).parent / "page"
PAGE_HEADERS = {
    # No inline script, and nothing from elsewhere. The chart library styles its tooltips inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # or a browser would mix two versions' scripts after an upgrade
}


class Health(Frozen):
    status: Literal["ok"]


class _PageFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(PAGE_HEADERS)
        return response


def create_app(settings: Settings) -> FastAPI:
    context = Context(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        context.start()
        yield
        context.stop()

    app = FastAPI(
        title="meshplan",
        version=__version__,
        summary="Plans LLM training: which parallel layouts fit, which is fastest, and what the run will cost.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        separate_input_output_schemas=False,
    )
    app.state.context = context
    add_error_handlers(app)
    app.add_middleware(Guard, token=settings.token)
    if settings.cors_origins:  # outermost, so that preflights need no token and refusals can be read
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["Authorization", "Content-Type"],
            expose_headers=["Location", "Retry-After", NOTES_HEADER],
        )
    # The guard checks the token; this only tells OpenAPI, and so /docs, to ask for it.
    security = [Depends(HTTPBearer(auto_error=False))] if settings.token else []
    guards = [*security, Depends(refuse_doubtful_json)]
    errors = documented(422, 503, *([401] if settings.token else []))
    for module in (estimates, checks, imports, searches, sweeps, trials, allocations, plans, catalogues, cost_tables):
        app.include_router(module.router, prefix="/v1", dependencies=guards, responses=errors)
    app.include_router(legacy.router, dependencies=guards, responses=errors)
    app.include_router(_pages)
    app.mount("/ui", _PageFiles(directory=PAGE_FOLDER))
    return app


_pages = APIRouter()


@_pages.get("/", tags=["health"])
async def health() -> Health:
    return Health(status="ok")


@_pages.get("/ui/", include_in_schema=False)
@_pages.get("/ui", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(PAGE_FOLDER / "index.html", headers=PAGE_HEADERS)


@_pages.get("/docs", include_in_schema=False)
async def docs() -> HTMLResponse:
    """FastAPI's own page, but with its files served from here, so that it works offline."""
    return get_swagger_ui_html(
        openapi_url="/openapi.json",
        title="meshplan API",
        swagger_js_url="/ui/vendor/swagger-ui-bundle.js",
        swagger_css_url="/ui/vendor/swagger-ui.css",
        swagger_favicon_url="/ui/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},
    )
