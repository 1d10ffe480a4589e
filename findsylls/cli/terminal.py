"""Tables and errors on the terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import typer


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 3, text_columns: int = 1) -> None:
    """Print aligned columns without truncation or wrapping, so that piped output is complete."""
    from rich.cells import cell_len

    def format_cell(value: Any) -> str:
        text = f"{value:.{digits}f}" if isinstance(value, float) else "" if value is None else str(value)
        return text if text.isprintable() else repr(text)

    lines = [list(header), *([format_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            cell + gap if index < text_columns else gap + cell
            for index, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ]
        print("  ".join(cells).rstrip())


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


def exit_on_errors(errors: Iterable[object]) -> None:
    """Print the failures, if there are any, and exit with status 1."""
    messages = [f"error: {error}" for error in errors]
    if messages:
        print_message("\n".join(messages))
        raise typer.Exit(1)
