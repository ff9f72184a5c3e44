"""Models by name, from the Hugging Face hub or its local cache."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.storage.model_files import SETTINGS_PATTERNS, WEIGHT_PATTERNS


def download(name: str, revision: str = "", *, weights: bool) -> Path:
    """Download a model, and return its snapshot's folder, which is named after the commit."""
    patterns = SETTINGS_PATTERNS + (WEIGHT_PATTERNS if weights else ())
    try:
        folder = snapshot_download(
            name, revision=revision or None, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    except errors.GatedRepoError:
        raise InputError(
            f"the model {name} is gated: accept its terms on huggingface.co, and set HF_TOKEN "
            "for the scheduler"
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"there is no model {name!r}: give a folder, or a name on huggingface.co such as "
            "openai-community/gpt2"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"the model {name!r} is not a folder, not cached, and {_why_not(error.__cause__)}"
        ) from None
    except Exception as error:
        raise HecopipeError(f"could not download {name}: {describe(error)}") from error
    return Path(folder)


def _why_not(cause: BaseException | None) -> str:
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(cause, errors.HfHubHTTPError):
        answer = cause.response
        return f"{answer.url.host} answered {answer.status_code}: try later, or give a folder"
    advice = machine.clock_advice() or "check the name and the network"
    return f"could not be fetched from huggingface.co: {advice}"


def cached(name: str, revision: str) -> list[Path]:
    """Return a list of the model's cached snapshot folder, or an empty one. Download nothing."""
    with suppress(errors.HFValidationError):
        if isinstance(found := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return [Path(found).parent]
    return []
