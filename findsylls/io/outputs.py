"""Checks of output paths, which every job runs before it does any work.

A file is replaced only if it is an unchanged output of the same kind of job. Token stores and saved models accept no
other outputs.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from findsylls import InputError
from findsylls.io.atomic import atomic_write
from findsylls.io.provenance import is_unchanged_file, record_file

CONFIG_NAME, WEIGHTS_NAME, STORE_METADATA_DIRECTORY = "config.json", "model.safetensors", "__run__"
_Inputs = Iterable[str | Path | None]
_OUTPUT_SUFFIXES = {
    "syllables": (".csv", ".jsonl"),
    "rates": (".csv",),
    "scores": (".csv",),
    "picture": (".png", ".pdf", ".svg", ".jpg"),
    "export": (".onnx", ".pt2", ".pt"),
}


def check_output_file(path: Path, kind: str, inputs: _Inputs = ()) -> None:
    """Raise `InputError` unless an output of this `kind` (a key of `_OUTPUT_SUFFIXES`) can safely go to `path`."""
    if path.suffix.lower() not in _OUTPUT_SUFFIXES[kind] or path.is_dir():
        raise InputError(f"{path}: expected a file name that ends in {' or '.join(_OUTPUT_SUFFIXES[kind])}.")
    _check_not_input(path, inputs)
    _check_replaceable(path, kind)
    check_output_directory(path.parent)


@contextmanager
def write_output_file(path: Path, kind: str) -> Iterator[Path]:
    """`atomic_write` for an output that a later job of the same `kind` may replace while it is unchanged."""
    with atomic_write(path) as temporary_path:
        yield temporary_path
        _check_replaceable(path, kind)  # the user may have saved a correction while the job ran
        record_file(path, temporary_path, kind)


def check_output_directory(directory: Path) -> None:
    """Raise `InputError` unless new files can be created in `directory`."""
    _check_outside_stores(directory)
    if _is_saved_model(directory):
        raise InputError(f"{directory}: contains a saved model; choose another directory.")
    _check_writable(directory)


def check_model_directory(directory: Path, overwrite: bool = False, inputs: _Inputs = ()) -> None:
    _check_not_input(directory, inputs)
    _check_outside_stores(directory)
    if _is_saved_model(directory):
        if not overwrite:
            raise InputError(f"{directory}: contains a saved model; choose another directory, or pass --overwrite.")
    elif (directory / CONFIG_NAME).exists() or (
        directory / WEIGHTS_NAME
    ).exists():  # other libraries use the same two names
        raise InputError(f"{directory}: contains another library's model; choose another directory.")
    _check_writable(directory)


def check_store_directory(directory: Path, inputs: _Inputs = ()) -> None:
    _check_not_input(directory, inputs)
    _check_outside_stores(directory.absolute().parent)
    entries = directory.iterdir() if directory.is_dir() and not (directory / STORE_METADATA_DIRECTORY).is_dir() else ()
    # Parquet readers treat every visible file as a shard. Shards that were copied without metadata are accepted.
    if unexpected := [path.name for path in entries if not re.match(r"[._]|part-\w+\.parquet$", path.name)]:
        raise InputError(f"{directory}: contains {unexpected[0]}, but a token store needs a dedicated directory.")
    _check_writable(directory)


def _is_saved_model(directory: Path) -> bool:
    try:
        return {"format_version", "model"} <= json.loads((directory / CONFIG_NAME).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _check_replaceable(path: Path, kind: str) -> None:
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_unchanged_file(path, kind))):
        raise InputError(
            f"{path}: exists and is not an unchanged output of this command. Choose another name, or delete it."
        )


def _check_not_input(path: Path, inputs: _Inputs) -> None:
    if path.exists() and any(file and os.path.exists(file) and path.samefile(file) for file in inputs):  # noqa: PTH110
        raise InputError(f"{path}: the output path is also an input.")


def _check_outside_stores(directory: Path) -> None:
    for path in (resolved := directory.resolve(), *resolved.parents):
        if (path / STORE_METADATA_DIRECTORY).is_dir():
            raise InputError(f"{path}: is a token store, which accepts no other outputs.")


def _check_writable(directory: Path) -> None:
    if re.match(r"[A-Za-z][\w+.-]+:(/|$)", directory.as_posix()):
        raise InputError(
            f"{directory}: expected a local path, not a URI; mount remote storage, or copy the output there."
        )
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise InputError(f"{ancestor}: expected a directory, found a file.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{ancestor}: no write permission.")
