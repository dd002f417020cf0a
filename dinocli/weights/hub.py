"""Fetching a model by its Hugging Face id. This is the only use of the network."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from dinocli.errors import DinoError, UserError, log
from dinocli.weights.foreign import (
    CARD,
    CONFIG,
    PROCESSOR,
    WEIGHT_FILES,
    is_timms,
    known_from,
    parts_of,
    read_json,
    weights_in,
)

_PATIENCE_SECONDS = 8


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(repo, CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = weights_in(folder)
    return folder if weights and all((folder / part).exists() for part in parts_of(weights)) else None


def _download(repo: str, name: str, revision: str | None) -> Path | None:
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None


def fetch(name: str) -> Path:
    """The model's folder in the cache, which is named after its commit."""
    repo, _, given = name.partition("@")
    revision = given or None
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UserError(f"There is no file or folder {name}.") from error
    if folder := _cached_folder(repo, revision):
        _complete(repo, folder)
        return folder
    try:
        Path(hub.constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        hub.get_token()  # it is read from beside the cache, which below would look like a failed request
    except OSError as error:
        raise _failure(error, name) from error
    try:
        # One short request first, because a download retries for minutes when there is no network.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, CONFIG, revision=revision), timeout=_PATIENCE_SECONDS)
    except HfHubHTTPError as error:
        raise _refusal(error, name) from error
    except Exception as error:  # the HTTP library's own errors differ between versions of the client
        raise UserError(
            f"{name} is not a file, a folder or a cached model, and Hugging Face cannot be reached "
            f"({type(error).__name__}). Connect once to fetch it, or copy its folder here and give that path."
        ) from error
    try:
        return _download_all(repo, revision)
    except DinoError:
        raise
    except Exception as error:
        raise _failure(error, name) from error


def _download_all(repo: str, revision: str | None) -> Path:
    folder = Path(hub.hf_hub_download(repo, CONFIG, revision=revision)).parent
    config = read_json(folder / CONFIG)
    commit = folder.name
    known_from(config, repo)
    log.info(f"Downloading {repo} from Hugging Face, at commit {commit[:8]}.")
    if not is_timms(config):
        _download(repo, PROCESSOR, commit)
    try:
        _download(repo, CARD, commit)
    except Exception:  # only its licence is read
        log.info(f"The model card of {repo} could not be fetched, so its licence is not recorded.")
    weights = next(filter(None, (_download(repo, name, commit) for name in WEIGHT_FILES)), None)
    for part in parts_of(weights) if weights else ():
        _download(repo, part, commit)
    return folder


def _complete(repo: str, folder: Path) -> None:
    """Another library may have cached the weights without the image processor."""
    if hub.try_to_load_from_cache(repo, PROCESSOR, revision=folder.name) or is_timms(
        read_json(folder / CONFIG)
    ):
        return  # it is here, or is known not to exist
    try:
        hub.get_hf_file_metadata(
            hub.hf_hub_url(repo, CONFIG, revision=folder.name), timeout=_PATIENCE_SECONDS
        )
        _download(repo, PROCESSOR, folder.name)
    except Exception as error:
        log.warning(
            f"The cache lacks the {PROCESSOR} of {repo}, and it cannot be fetched ({type(error).__name__}). "
            "Features will differ if the model's preprocessing is not the usual one."
        )


def _refusal(error: HfHubHTTPError, name: str) -> DinoError:
    status = error.response.status_code
    code = error.response.headers.get("X-Error-Code")
    if status == 429:
        return DinoError(
            f"Hugging Face is limiting this address's requests (HTTP 429), so {name} was not fetched. Wait a "
            "few minutes, or log in with `hf auth login`, which raises the limit."
        )
    if status >= 500:
        return DinoError(f"Hugging Face failed to give {name} (HTTP {status}). Try again later.")
    if code == "RevisionNotFound":
        return UserError(f"{name}: the model has no such branch, tag or commit.")
    if code == "EntryNotFound":
        return UserError(f"{name} has no {CONFIG}. Download its weights file, and give that path.")
    if status == 401 and "authorization" in error.response.request.headers:
        # A good token gets 403 from a gated model, and 404 from an unknown one.
        return UserError(
            f"Hugging Face refused your token for {name} (HTTP 401): it is wrong or has expired. Log in "
            "again with `hf auth login`, or correct or unset HF_TOKEN."
        )
    if code == "GatedRepo" or (status in (401, 403) and code != "RepoNotFound"):
        kind = "is gated" if code == "GatedRepo" else "is gated, private or unknown"
        return UserError(
            f"{name} {kind} (HTTP {status}). Accept its terms at https://huggingface.co/"
            f"{name.partition('@')[0]}, then log in with `hf auth login` or set HF_TOKEN."
        )
    return UserError(
        f"There is no file or folder {name}, and Hugging Face gives no model of that name (HTTP {status}). "
        "Check the spelling; a private model needs `hf auth login`."
    )


def _failure(error: Exception, name: str) -> DinoError:
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError):
            return _refusal(each, name)
    if isinstance(error, OSError) and error.errno:
        return DinoError(
            f"Cannot write {name} to the cache in {hub.constants.HF_HUB_CACHE}: {error.strerror}. Set "
            "HF_HOME to a folder that you can write to."
        )
    return DinoError(f"Could not download {name}: {str(error).partition(chr(10))[0]} Try again.")
