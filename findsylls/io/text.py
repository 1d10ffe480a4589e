"""Reading text files of unknown encoding."""

import stat
from pathlib import Path

from findsylls import InputError

MAX_TEXT_BYTES = 1 << 30


def check_regular_file(path: Path) -> int:
    """Return the size of a regular file. Pipes and devices are rejected, because opening them can block."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: not a regular file, but a directory, a pipe or a device.")
    return status.st_size


def read_bytes(path: Path) -> bytes:
    if check_regular_file(path) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: exceeds the maximum size of 1 GiB for an annotation or a table.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def decode_text(data: bytes) -> str:
    """Decode like Praat: by the byte-order mark, or else as UTF-8, or else as Latin-1."""
    from bs4 import UnicodeDammit

    return (UnicodeDammit(data, user_encodings=["utf-8", "latin-1"]).unicode_markup or "") if data else ""


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path))
