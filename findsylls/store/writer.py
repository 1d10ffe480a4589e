"""The token store: Parquet shards with a row for each recording or segment.

    DIRECTORY/part-*.parquet          written atomically
    DIRECTORY/__run__/model/          the model, for fit-units and for resuming
    DIRECTORY/__run__/owner           the token of the current run, and the names of the shards that it appended
    DIRECTORY/__run__/staged/         outputs that may replace rows at the end of a run; see `store.session`
    DIRECTORY/__run__/unreadable.csv  the failures of the last run

Parquet readers skip names that start with two underscores, so they open DIRECTORY directly.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from findsylls import InputError
from findsylls.io.outputs import STORE_METADATA_DIRECTORY, check_store_directory
from findsylls.model import serialization
from findsylls.model.fingerprint import check_fingerprints_match, compute_fingerprint
from findsylls.model.migrations import migrate_config, migrate_fingerprint
from findsylls.model.syllabifier import Syllabifier
from findsylls.store import shards
from findsylls.store.editor import ShardEditor
from findsylls.store.identity import Identity
from findsylls.store.session import StoreOptions, StoreSession

_IGNORED_HEADER_KEYS = ("format_version", "source")  # a codebook's source only repeats the model's other stages


class TokenStore:
    """A directory of shards. One run writes to it at a time: a new run takes over, and the old one stops."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.metadata_directory = self.directory / STORE_METADATA_DIRECTORY

    def list_shards(self) -> list[Path]:
        return shards.list_shards(self.directory)

    def list_validated_shards(self) -> list[Path]:
        """Raises `InputError` if there are no shards, or if one is a duplicate or is from another model."""
        paths, by_first_rows = self.list_shards(), dict[tuple[Identity, ...], Path]()
        if not paths:
            raise InputError(f"{self.directory}: no token store there; `findsylls tokenize` writes one.")
        first = migrate_config(shards.read_header(paths[0]), {})
        for path in paths:
            header = migrate_config(shards.read_header(path), {})
            # An interrupted migration leaves two formats, whose digests may cover different tensors.
            ignored = _IGNORED_HEADER_KEYS + ("weights",) * (header["format_version"] != first["format_version"])
            check_fingerprints_match(first, header, f"{path} does not belong with {paths[0].name}", ignored)
            if (original := by_first_rows.setdefault(tuple(shards.read_index(path, True)), path)) != path:
                raise InputError(f"{path}: it repeats rows of {original.name}; move one of them out of the store.")
        return paths

    def load_model(self) -> Syllabifier:
        """Load the model that wrote the store."""
        shard = self.list_validated_shards()[0]
        model = Syllabifier.from_pretrained(self.metadata_directory / "model")
        stored = _migrate_header(shards.read_header(shard), model)["model"]
        message = f"{shard} is from another model"
        check_fingerprints_match(stored, compute_fingerprint(model), message, _IGNORED_HEADER_KEYS)
        return model

    def resolve_options(self, options: StoreOptions) -> StoreOptions:
        """Fill in the settings that `options` leaves open: the store's own, or the defaults for a new store."""
        header = self._read_first_header()
        embeddings = header.get("embeddings", True) if options.embeddings is None else options.embeddings
        stored_columns = header.get("columns") or []
        columns = stored_columns if set(options.columns) in (set(), set(stored_columns)) else options.columns
        return replace(options, embeddings=embeddings, columns=columns)

    def iter_embeddings(self) -> Iterator[np.ndarray]:
        """Read all embeddings lazily, as (syllable, channel) blocks."""
        for shard in self.list_shards():
            with shards.open_shard_checked(shard) as file:
                if "embeddings" not in file.schema_arrow.names:
                    raise InputError(f"{self.directory}: the store was written without embeddings.")
                for batch in file.iter_batches(128, columns=["embeddings"], use_threads=False):
                    yield shards.check_finite(shards.to_matrix(batch.column(0).flatten()), shard)

    def start_session(
        self, model: Syllabifier, options: StoreOptions, channel: int | None = None, has_loader: bool = False
    ) -> StoreSession:
        """Take over the store, unless it has another model or settings. `has_loader` selects `add_loader_outcome`."""
        check_store_directory(self.directory)
        self.metadata_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.metadata_directory / "lock"):
            options, stored_header = self.resolve_options(options), self._read_first_header()
            header = {"format_version": shards.FORMAT_VERSION, "model": compute_fingerprint(model)}
            header |= {"embeddings": options.embeddings, "columns": options.columns or None}
            header |= {"channel": channel or (None if has_loader else stored_header.get("channel"))}
            if stored_header:
                self.list_validated_shards()
                message = (
                    f"{self.directory} was written with another model or settings. "
                    "Name none to resume with its own, or choose a new directory"
                )
                check_fingerprints_match(_migrate_header(stored_header, model), header, message, _IGNORED_HEADER_KEYS)
            else:
                for path in shards.list_shards(self.metadata_directory / "staged"):
                    path.unlink()  # the model that computed it is unknown
                with suppress(InputError):  # a model with stages that cannot be saved may still fill a store
                    serialization.write_module(model, self.metadata_directory / "model")
            return StoreSession(ShardEditor(self.directory, header), options, has_loader)

    def _read_first_header(self) -> dict[str, Any]:
        return shards.read_header(paths[0]) if (paths := self.list_shards()) else {}


def _migrate_header(header: dict[str, Any], model: Syllabifier) -> dict[str, Any]:
    return header | {"model": migrate_fingerprint(header["model"], model)}
