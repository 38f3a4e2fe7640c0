"""Fetches a config from the Hugging Face Hub: that one file, and never weights or code."""

from functools import cache
from pathlib import Path

from ...base.errors import InputError

CONFIG_FILE = "config.json"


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
    except errors.LocalEntryNotFoundError:
        problem, fix = "is not a local path, and the Hub cannot be reached", "Name a local config.json instead."
    except errors.EntryNotFoundError:
        problem, fix = f"has no {CONFIG_FILE} on the Hub", "Name a model in transformers' format."
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of huggingface_hub
        reason = str(error).strip().partition("\n")[0]
        problem, fix = f"could not be fetched from the Hub: {reason}", "Name a local config.json instead."
    raise InputError(f"{hub_id} {problem}", fix=fix)
