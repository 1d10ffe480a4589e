"""Atomic file replacement."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def atomic_write(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path in the directory of `target`, and rename it to `target` if the block succeeds.

    If `durable`, the file is synced to disk before the rename, so that it also survives a power failure.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid4().hex}.partial")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
