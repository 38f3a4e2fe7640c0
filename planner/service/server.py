"""Runs the application under uvicorn."""

import socket
from collections.abc import Callable

import uvicorn

from .app import create_app
from .settings import Settings

SHUTDOWN_GRACE_S = 3


def serve(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Listens on the bound socket once the workers are warm, until a signal stops it."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                on_ready()

    config = uvicorn.Config(create_app(settings), log_level="warning", timeout_graceful_shutdown=SHUTDOWN_GRACE_S)
    Server(config).run(sockets=[listener])
