"""`meshplan serve`."""

import os
import socket
from contextlib import suppress
from typing import Annotated

import typer

from ...models.base.errors import InputError
from ..service.settings import DEFAULT_QUEUE_SIZE, Settings
from .common import DbOption, JsonOption, print_json, print_note

DEFAULT_WORKERS = max(2, min((os.cpu_count() or 1) - 1, 4))


def command(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any address but a loopback one needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None, typer.Option(metavar="TEXT", envvar="MESHPLAN_TOKEN", help="Clients send it as a bearer token.")
    ] = None,
    cors_origins: Annotated[
        list[str] | None,
        typer.Option("--cors-origin", metavar="URL", help="A site whose pages may call the API. Repeatable."),
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="Searches that run at once.")
    ] = DEFAULT_WORKERS,
    queue_size: Annotated[int, typer.Option(metavar="N", min=0, help="Searches that may wait.")] = DEFAULT_QUEUE_SIZE,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve the HTTP API, and the page at /ui, until interrupted."""
    settings = Settings(db, host, token, tuple(cors_origins or ()), workers, queue_size)
    with _bind(host, port) as listener:
        from ..service.server import serve

        def announce() -> None:
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            if as_json:
                print_json({"url": url}, one_line=True)
            print_note(f"the page is at {url}/ui and the API's reference at {url}/docs. Ctrl-C stops the server.")

        with suppress(KeyboardInterrupt):
            serve(settings, listener, announce)


def _bind(host: str, port: int) -> socket.socket:
    """Bound here, so that a port in use is an ordinary error, raised before the database is touched."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if os.name == "posix":  # a restart need not wait for old connections; on Windows this would share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit this. Without it, Nagle's algorithm delays each answer on a kept-alive connection by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        problem = f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}"
        raise InputError(problem, fix="Choose another --host or --port.") from error
    return listener
