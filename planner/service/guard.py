"""What a request must pass before any route sees it."""

import secrets

from fastapi import HTTPException, Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...models.files.documents import parse_json
from ...models.files.text import decode_text
from .errors import refusal
from .settings import MAX_BODY_BYTES, is_loopback

# These hold no data, and a browser cannot send a token when it opens a page.
OPEN_PATHS = ("/", "/ui", "/docs", "/openapi.json")
_TOO_LARGE = f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None):
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif answer := self._refusal(scope["path"], Headers(scope=scope)):
            await answer(scope, receive, send)
        else:
            await self._app(scope, _limited(receive), send)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self._token is None:
            # A web page can point a name of its own at 127.0.0.1, and would then share this server's origin.
            if not is_loopback(_host_name(headers.get("host", "localhost"))):
                return refusal(403, "without a token, the service answers only to localhost and loopback addresses")
        elif not (path in OPEN_PATHS or path.startswith("/ui/") or self._has_token(headers)):
            return refusal(401, "send the token as Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
        length = headers.get("content-length", "")
        return refusal(413, _TOO_LARGE) if length.isdecimal() and int(length) > MAX_BODY_BYTES else None

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), str(self._token).encode())


async def refuse_doubtful_json(request: Request) -> None:
    """FastAPI's parser would let the last of two equal keys win, and take any depth of nesting."""
    if request.method == "POST" and (body := await request.body()):
        parse_json(decode_text(body))


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _limited(receive: Receive) -> Receive:
    """A chunked body does not say its size beforehand."""
    received_bytes = 0

    async def limited_receive() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return limited_receive
