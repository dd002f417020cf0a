"""Fetching a model by its Hugging Face id. This is the only use of the network."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from dinocli.errors import DinoError, UserError, log
from dinocli.weights.huggingface import CONFIG, PROCESSOR, WEIGHTS, read_architecture

_PATIENCE_SECONDS = 8


def cached_folder(repo: str) -> Path | None:
    # The weights are fetched last, so cached weights mean that the download finished.
    found = hub.try_to_load_from_cache(repo, WEIGHTS)
    return Path(found).parent if isinstance(found, str) and Path(found).with_name(CONFIG).exists() else None


def fetch(repo: str) -> Path:
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"There is no file or folder {repo}.") from error
    if folder := cached_folder(repo):
        return folder
    _check_reachable(repo)
    try:
        folder = Path(hub.hf_hub_download(repo, CONFIG)).parent
        read_architecture(folder, repo)
        log.info(f"Downloading {repo} from Hugging Face.")
        try:
            hub.hf_hub_download(repo, PROCESSOR)
        except RemoteEntryNotFoundError:
            log.info(f"{repo} has no {PROCESSOR}, so DINOv2's usual preprocessing is assumed.")
        return Path(hub.hf_hub_download(repo, WEIGHTS)).parent
    except DinoError:
        raise
    except Exception as error:  # the HTTP library's own errors differ between versions of the client
        raise DinoError(f"Could not download {repo}: {str(error).splitlines()[0]} Try again.") from error


def _check_reachable(repo: str) -> None:
    """One short request, because a download retries for minutes when there is no network."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, CONFIG), timeout=_PATIENCE_SECONDS)
    except HfHubHTTPError as error:
        raise UserError(
            f"There is no file or folder {repo}, and Hugging Face gives no model of that name (HTTP "
            f"{error.response.status_code}). Check the spelling; a private model needs `hf auth login`."
        ) from error
    except Exception as error:
        raise UserError(
            f"{repo} is not a file, a folder or a cached model, and Hugging Face cannot be reached "
            f"({type(error).__name__}). Connect once to fetch it, or copy its folder here and give that path."
        ) from error
