"""CSV and JSON Lines."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from findsylls import InputError
from findsylls.io.atomic import atomic_write
from findsylls.io.outputs import write_output_file
from findsylls.io.results import Result, encode_letters
from findsylls.io.text import read_text

if TYPE_CHECKING:
    import pandas

# A spreadsheet would run text that starts like this as a formula. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_TOTAL = re.compile(r"(?i)(.*\.\w+ |grand )?totals?:?")  # the first cell of a spreadsheet's total or subtotal
_ITEM_COLUMNS = ("file", "id", "offset", "speaker")


class Table(NamedTuple):
    """Named columns of plain values. A blank is `None`."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns)

    def to_csv(self, path: str | Path, output_kind: str | None = None) -> None:
        """Write CSV. A job passes its `output_kind`, and then replaces only its own unchanged output."""
        with (
            write_output_file(Path(path), output_kind) if output_kind else atomic_write(Path(path)) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(self.columns)
            for row in self.rows:
                writer.writerow(
                    ["'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
                )


def build_syllable_table(results: Iterable[Result]) -> Table:
    """A row for each syllable. An item without syllables gets one row of blanks."""
    records = [(_get_item_fields(result), _get_rounded_columns(result)) for result in results]
    item_names = [name for name in _ITEM_COLUMNS if name == "file" or any(name in fields for fields, _ in records)]
    names = list(dict.fromkeys(name for _, columns in records for name in columns)) or ["start", "nucleus", "end"]
    rows: list[Sequence[Any]] = []
    for fields, columns in records:
        blanks, prefix = [None] * max(len(columns["start"]), 1), [fields.get(name) for name in item_names]
        rows += ((*prefix, *row) for row in zip(*(columns.get(name) or blanks for name in names), strict=True))
    return Table([*item_names, *("unit" if name == "units" else name for name in names)], rows)


def write_jsonl(path: Path, results: Iterable[Result]) -> None:
    """Write a line for each result, with a list for each column."""
    with (
        write_output_file(path, "syllables") as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for result in results:
            record = _get_item_fields(result) | {"duration": result.duration, **_get_rounded_columns(result)}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def read_csv(
    path: Path, required: Sequence[str], any_of: Sequence[str] = (), read: Callable[[Path], str] = read_text
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield numbered rows after the header: the first line that has the `required` columns and one of `any_of`.

    The delimiter is detected from that line, so a spreadsheet's export in any locale gives the same rows.
    """
    text = io.StringIO(read(path), newline="")
    for skipped, line in enumerate(islice(text, 1000), 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:100_000].replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            header = [name.strip().lower() for name in cells]
            if set(required) <= set(header) and (not any_of or set(any_of) & set(header)):
                if repeated := [name for name in (*required, *any_of) if header.count(name) > 1]:
                    raise InputError(f"{path}, line {skipped}: more than one column is named {repeated[0]}.")
                # Corpora write tab-separated sentences without escaping, so there a quotation mark is literal.
                quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
                reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
                return _iter_rows(path, reader, header, skipped)
    raise InputError(f"{path}: no header line names the columns {', '.join(required) or ' or '.join(any_of)}.")


def read_predictions(path: Path) -> list[Result]:
    """Read the columns file, start and end, and optionally nucleus (default: the midpoint) and ipa."""
    recordings: dict[str, list[tuple[list[float], str]]] = {}
    has_ipa = False
    for line, row in read_csv(path, ("file", "start", "end")):
        name, has_ipa = row["file"], "ipa" in row
        if _TOTAL.fullmatch(name):
            continue
        if not name:
            raise InputError(f"{path}, line {line}: the file name is missing.")
        syllables = recordings.setdefault(name, [])
        cells = [row[column] for column in ("start", "nucleus", "end") if column in row]
        offset = row["offset"] if "id" in row and row.get("offset") else "0"  # of a segment, as `segment` writes it
        if any(cells):
            try:
                times = [float(offset.replace(",", ".")) + float(cell.replace(",", ".")) for cell in cells]
            except ValueError:
                times = [math.nan]
            if not (math.isfinite(sum(times)) and times[0] <= times[-1]):
                raise InputError(f"{path}, line {line}: expected times in seconds from start to end, not {cells}.")
            syllables.append((times if len(times) == 3 else [times[0], sum(times) / 2, times[1]], row.get("ipa", "")))
    return [_build_predictions(name, sorted(syllables), has_ipa) for name, syllables in recordings.items()]


def _build_predictions(file: str, syllables: list[tuple[list[float], str]], has_ipa: bool) -> Result:
    letters = encode_letters([ipa for _, ipa in syllables]) if has_ipa else None
    return Result(file, math.nan, np.reshape([times for times, _ in syllables], (-1, 3)), letters=letters)


def _iter_rows(path: Path, reader: Any, header: list[str], skipped: int) -> Iterator[tuple[int, dict[str, str]]]:
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if reader.dialect.quoting == csv.QUOTE_NONE:  # a spreadsheet still quotes whole cells
                cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, but only {len(header)} columns")
            if any(cells) and [cell.lower() for cell in cells] != header:
                cells = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
                yield skipped + reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}.") from error


def _get_item_fields(result: Result) -> dict[str, Any]:
    values = (result.file, None if result.id == result.file else result.id, result.offset, result.speaker)
    return {name: value for name, value in zip(_ITEM_COLUMNS, values, strict=True) if value is not None}


def _get_rounded_columns(result: Result) -> dict[str, list[Any]]:
    columns = result.get_columns().items()
    return {
        name: (values.astype(float).round(4) if values.dtype.kind == "f" else values).tolist()
        for name, values in columns
    }
