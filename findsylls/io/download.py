"""Model files from a local directory or the Hugging Face Hub. Downloads are cached and show their progress."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from findsylls import InputError

# Serializations of the same weights, in order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class MissingFileError(InputError):
    """The directory or repository is accessible, and does not contain the file."""


class DownloadError(InputError):
    """The file may exist, but could not be downloaded."""


def _is_local(source: str | Path) -> bool:
    return isinstance(source, Path) or Path(source).exists()


def fetch_file(source: str | Path, *names: str, revision: str | None = None) -> Path:
    """The first of `names` that exists in a directory or a hub repository.

    A name is skipped only if the file is known to be absent, so a failed download never changes the selection.
    """
    for index, name in enumerate(names):
        if not _is_local(source):
            if path := _download_file(str(source), name, revision, names[index + 1 :]):
                return path
        elif (Path(source) / name).is_file():
            return Path(source) / name
    raise MissingFileError(f"{source}: no {' or '.join(names)} found.")


def fetch_model(source: str | Path, revision: str | None = None) -> tuple[Path, str | None]:
    """The directory with the config and weights of a transformers model, and its commit if it is from the hub."""
    directory = fetch_file(source, "config.json", revision=revision).parent
    if _is_local(source):
        return directory, None
    commit = directory.name
    weights = fetch_file(source, *_WEIGHT_FILES, revision=commit)
    if weights.suffix == ".json":
        for shard in set(json.loads(weights.read_bytes())["weight_map"].values()):
            fetch_file(source, shard, revision=commit)
    return directory, commit


def _download_file(repository: str, name: str, revision: str | None, alternatives: Sequence[str]) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise InputError(f"{repository}: no such file or directory, and not a hub id.") from None
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"{repository}: the repository is gated. Request access on its hub page, and run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise DownloadError(
            f"{repository}: not a directory, and no such repository was found on the hub. Check the spelling; "
            "if the repository is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise DownloadError(f"{repository}: the repository has no revision {revision}.") from error
    except Exception as error:  # huggingface_hub's errors have no common base class
        if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(cached)
        if _can_skip_offline(repository, name, revision, alternatives):
            return None
        revision_option = f" --revision {revision}" if revision else ""
        raise DownloadError(
            f"{repository}: not a directory, and {name} could not be downloaded ({type(error).__name__}). "
            f"On a machine with network access, run `hf download {repository}{revision_option}` "
            "and copy its cache (HF_HOME) here, or give a local path instead of the hub id (--model or --encoder). "
            "The default syllabifier, --preset tagger, needs no download."
        ) from error


def _can_skip_offline(repository: str, name: str, revision: str | None, alternatives: Sequence[str]) -> bool:
    """Whether the cache records that the repository has no file `name`, or has the same weights in another file."""
    import huggingface_hub as hub

    with suppress(Exception):  # only `hf download` caches the listing, and only in recent releases
        if name not in {file.path for file in hub.get_cached_repo_tree(repository, revision=revision)}:
            return True
    equivalents = [other for other in alternatives if {name, other} <= set(_WEIGHT_FILES)]
    cached = [hub.try_to_load_from_cache(repository, file, revision=revision) for file in (name, *equivalents)]
    return cached[0] is not None or any(isinstance(path, str) for path in cached)
