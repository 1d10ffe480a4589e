"""The command line: each command parses options, calls one job and prints. `--help` loads no heavy library."""

import io
import logging
import signal
import sys
import threading
from types import FrameType

import typer

from findsylls import InputError
from findsylls.cli import corpora, models, recordings, scores

app = typer.Typer(
    help="Cut speech into syllables, embed them, tokenize them and score the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(recordings.segment, recordings.rate, recordings.plot, scores.evaluate),
    *(corpora.tokenize, corpora.fit_units, corpora.import_units, models.finetune, models.export, models.presets),
):
    app.command()(command)


def _exit_on_signal(signal_number: int, _: FrameType | None) -> None:
    """Raise, so that temporary files are removed. Lightning's handler would exit with status 0, or not at all."""
    sys.exit(128 + signal_number)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a file name's characters
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal) if is_main_thread else None
    # Jobs log how they read their inputs, which a command prints to stderr.
    logger, handler = logging.getLogger("findsylls"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="findsylls")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
