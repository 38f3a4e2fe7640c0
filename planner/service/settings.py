"""How a server is set up, and which set-ups are refused."""

import ipaddress
import re
from dataclasses import dataclass

from ...models.base.errors import InputError

MAX_BODY_BYTES = 2**20
DEFAULT_QUEUE_SIZE = 16
_ORIGIN = re.compile(r"https?://[^/\s?#@]+")
_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Settings:
    db: str | None = None
    host: str = "127.0.0.1"
    token: str | None = None
    cors_origins: tuple[str, ...] = ()
    workers: int = 2
    queue_size: int = DEFAULT_QUEUE_SIZE

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"{self.host!r} is not a loopback address, so other machines could use the service",
                field="--host",
                fix="Give a token with --token or MESHPLAN_TOKEN.",
            )
        if self.token is not None and not _TOKEN.fullmatch(self.token):
            raise InputError("a token is one or more ASCII characters, without spaces", field="--token")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin) and not (origin == "*" and self.token):
                raise InputError(
                    f"{origin!r} is not an origin",
                    field="--cors-origin",
                    fix="Write it like https://example.com, without a path. * needs a token.",
                )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
