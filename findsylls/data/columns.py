"""The column names of every tabular input: CSV, JSON Lines, Parquet, data sets and dict batches."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from findsylls import InputError

# In order of precedence. Names are compared after `_normalize_name`, so `start` also matches `Start Time (s)`.
COLUMN_NAMES = {
    "audio": (
        *("audio", "waveform", "file", "audio_filepath", "path"),
        *("wav", "file_name", "filename", "speech", "input_values"),
    ),
    "id": ("id",),
    "start": ("start", "begin", "onset", "tmin", "xmin", "offset"),
    "end": ("end", "stop", "tmax", "xmax"),
    "duration": ("duration",),
    "channel": ("channel",),
    "sample_rate": ("sample_rate", "sampling_rate", "sr"),
    "lengths": ("lengths", "audio_lens", "length"),
}
_SECONDS_SUFFIX = re.compile(r"(_?time|_ts)?(_(in_)?(s|secs?|seconds))?$")
_TIME_LIKE_NAME = re.compile(r"(^|_)(start|beg|begin|onset|offset|end|stop|finish)(ms)?(_|$)|^(from|to|t[01])$")
_DURATION_LIKE_NAME = re.compile(r"^(dur|duration|len|length)(ms)?(_|$)")
_TIME_LIKE_VALUE = re.compile(r"[\d:.,]*\d")
_CHANNEL_LETTERS = {"a": 1, "b": 2, "l": 1, "r": 2, "left": 1, "right": 2}


class ColumnError(InputError):
    """A column cannot be interpreted, which makes every row of its table unreliable."""


class Record(NamedTuple):
    """A row of any input."""

    audio: Any  # samples, a file's bytes or path, a Hugging Face audio value, or the exception that the row caused
    id: str | None = None
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    sample_rate: Any = None  # of decoded samples
    metadata: Mapping[str, Any] | None = None


@lru_cache(256)
def match_columns(names: tuple[Any, ...]) -> dict[str, list[str]]:
    """The columns for each key of `COLUMN_NAMES`, and those that are only named like a time or a duration."""
    normalized = {name: _normalize_name(name) for name in names if isinstance(name, str)}
    columns = {
        role: [name for alias in aliases for name in normalized if normalized[name] == alias]
        for role, aliases in COLUMN_NAMES.items()
    }
    if "onset" in normalized.values():  # `offset` is then its counterpart
        offsets = [name for name in normalized if normalized[name] == "offset"]
        columns["start"], columns["end"] = [n for n in columns["start"] if n not in offsets], columns["end"] + offsets
    known = {name for matches in columns.values() for name in matches}
    return columns | {
        "unknown_time": [n for n in normalized if n not in known and _TIME_LIKE_NAME.search(normalized[n])],
        "unknown_duration": [n for n in normalized if _DURATION_LIKE_NAME.match(normalized[n])],
    }


def select_audio_column(row: Mapping[str, Any], directory: Path = Path()) -> str | None:
    """Audio in the row takes precedence over a path, and a path that exists in `directory` over one that does not."""
    names = [name for name in match_columns(tuple(row))["audio"] if not _is_blank(row[name])]
    if embedded := [name for name in names if not _is_reference(row[name])]:
        return embedded[0]
    if len(others := [name for name, value in row.items() if _is_audio_value(value)]) > 1:
        raise ColumnError(f"the columns {', '.join(others)} all contain audio; rename the one to read to `audio`")
    if len(names) > 1:
        names.sort(key=lambda name: not (directory / str(row[name])).exists())
    return next(iter(others or names), None)


def parse_row(row: Mapping[str, Any], directory: Path = Path(), duration_implies_start: bool = False) -> Record:
    """Raises `ValueError` if this row is invalid, and `ColumnError` if all are.

    Args:
        duration_implies_start: a `duration` without a start is a segment from 0, as in NeMo, and not only metadata.
    """
    columns, audio_column = match_columns(tuple(row)), select_audio_column(row, directory)

    def get_value(role: str) -> Any:
        for name in columns[role]:
            if (value := _to_scalar(row[name])) is not None:
                return value
        return None

    start, end = (_parse_seconds(role, get_value(role)) for role in ("start", "end"))
    # pandas writes NaN for a blank, so NaN in both a start and an end column denotes the whole file.
    if start is None and not columns["end"] and (names := [n for n in columns["start"] if isinstance(row[n], float)]):
        raise ValueError(f"expected {names[0]} in seconds, not NaN")
    if start is None and end is not None and columns["start"]:
        raise ValueError(f"end={end}, but start is blank")
    uses_duration = end is None and (start is not None or duration_implies_start)
    duration = _parse_seconds("duration", get_value("duration")) if uses_duration else None
    if start is None or (end is None and duration is None):
        names = columns["unknown_time"] + ([] if start is None else columns["unknown_duration"])
        _check_unknown_times({name: _to_scalar(row[name]) for name in names})
    if duration or (duration == 0 and not duration_implies_start):  # in NeMo, 0 is the rest of the file
        end = duration + 0.01 if start is None else start + duration  # a whole file's duration is rounded
    start = 0.0 if start is None and end is not None else start
    item_id = get_value("id")
    return Record(
        None if audio_column is None else row[audio_column],
        None if item_id is None else str(item_id),
        *validate_segment(start, end),
        _parse_channel(get_value("channel")) if columns["channel"] else None,
        get_value("sample_rate"),
        {
            name: value
            for name, value in row.items()
            if isinstance(value, str) or not (name == audio_column or _is_audio_value(value))
        },
    )


def validate_segment(start: float | None, end: float | None) -> tuple[float | None, float | None]:
    if start is not None and not 0 <= start < (math.inf if end is None else end):
        raise ValueError(f"expected 0 <= start < end, not start={start} and end={end}")
    return start, None if end == math.inf else end


def _normalize_name(name: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    return _SECONDS_SUFFIX.sub("", name, count=1)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def _is_reference(value: Any) -> bool:
    """Whether `value` only names audio: a path, a number, or a batch's list of paths."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], str | Path)
    return isinstance(value, str | Path | int | float)


def _is_audio_value(value: Any) -> bool:
    """Whether `value` comes from a Hugging Face `Audio` column, as a dict or as a torchcodec decoder."""
    if isinstance(value, str):
        return False
    if isinstance(value, dict):
        return "bytes" in value or "array" in value
    return hasattr(value, "get_all_samples")


def _to_scalar(value: Any) -> Any:
    """`None` for a blank, and for a list such as the start times of a row's words."""
    if isinstance(value, str):
        return value or None
    if hasattr(value, "ndim"):
        value = value.item() if value.ndim == 0 else None
    return None if _is_blank(value) or isinstance(value, list | tuple | dict) else value


def _parse_seconds(role: str, value: Any) -> float | None:
    try:
        return None if value is None else float(str(value).replace(",", "."))
    except ValueError:
        raise ValueError(f"expected {role} in seconds, not {value!r}") from None


def _check_unknown_times(values: dict[str, Any]) -> None:
    if names := [name for name, value in values.items() if _TIME_LIKE_VALUE.fullmatch(str(value))]:
        raise ColumnError(
            f"unrecognized time columns {', '.join(names)}. If they delimit segments, provide `start` and `end` in "
            "seconds; otherwise rename or remove them"
        )


def _parse_channel(value: Any) -> int | None:
    """Other text, such as the name of a broadcaster, is only metadata."""
    text = str(value).lower()
    if not re.fullmatch(r"\d{1,4}([.,]0+)?", text):
        return _CHANNEL_LETTERS.get(text)
    if not (channel := int(float(text.replace(",", ".")))):
        raise ColumnError("channel=0, but channels count from 1; add 1 to that column, or remove it to mix channels")
    return channel
