"""Fetches a config from the Hugging Face Hub: that one file, and never weights or code."""

from functools import cache
from http import HTTPStatus
from pathlib import Path

from ...base.errors import InputError

CONFIG_FILE = "config.json"
_USE_LOCAL = "Name a local config.json instead."


@cache  # a batch names the same model many times
def download_config(hub_id: str) -> Path:
    """`hub_id` is owner/name or owner/name@revision. The Hub's own cache, token and offline settings apply."""
    from huggingface_hub import errors, hf_hub_download  # slow to import

    repository, _, revision = hub_id.partition("@")
    try:
        return Path(hf_hub_download(repository, CONFIG_FILE, revision=revision or None))
    except errors.GatedRepoError:
        problem, fix = "is gated", "Accept its licence on the Hub and set HF_TOKEN, or name a local config.json."
    except errors.RepositoryNotFoundError:
        problem, fix = "is neither a local path nor on the Hub", "Check the name; for a private model, set HF_TOKEN."
    except errors.RevisionNotFoundError:
        problem, fix = "names a revision that the Hub does not have", "Check what follows the @."
    except errors.LocalEntryNotFoundError as error:  # also stands for most refusals, which are then its cause
        problem, fix = _refusal(error.__cause__) or ("is not a local path, and the Hub cannot be reached", _USE_LOCAL)
    except errors.EntryNotFoundError:
        problem, fix = f"has no {CONFIG_FILE} on the Hub", "Name a model in transformers' format."
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of huggingface_hub
        reason = str(error).strip().partition("\n")[0]
        problem, fix = _refusal(error) or (f"could not be fetched from the Hub: {reason}", _USE_LOCAL)
    raise InputError(f"{hub_id} {problem}", fix=fix)


def _refusal(error: BaseException | None) -> tuple[str, str] | None:
    """The problem and its fix, if the Hub answered with an error status."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        fix = "Check that HF_TOKEN may read it and that no proxy blocks the Hub, or name a local config.json."
        return f"was refused by the Hub: access is forbidden (HTTP {status})", fix
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "Wait a few minutes, set HF_TOKEN for a higher limit, or name a local config.json."
        return f"was not fetched: the Hub's rate limit is reached (HTTP {status})", fix
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        fix = "Try again later, or name a local config.json."
        return f"was not fetched: the Hub is unavailable (HTTP {status})", fix
    return None
