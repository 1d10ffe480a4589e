"""Model loading, data splits, timing and table output, shared by the benchmarks."""

import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from findsylls import Frames, Syllabifier, Syllables

SPLITS = ("selection", "test")
LEVELS = ("nucleus", "boundary", "span")


def load_model(name: str, **changes: Any) -> Syllabifier:
    """Load a saved model's directory, or a preset with the `changes` of `Syllabifier.from_preset`."""
    if Path(name, "config.json").is_file():
        return Syllabifier.from_pretrained(name, **changes)
    return Syllabifier.from_preset(name, **changes)


def get_speaker(path: Path) -> str:
    return path.name.split("-")[0]


def select_split(paths: Iterable[Path], split: str, by_file: bool = False) -> list[Path]:
    """The sorted `paths` in `split`, by a hash of the speaker, or of the file name if `by_file` is true.

    Model and decoder settings are chosen on `selection` only. `all` is both splits.
    """
    keys = {path: path.name if by_file else get_speaker(path) for path in sorted(paths)}
    return [path for path, key in keys.items() if split in ("all", SPLITS[zlib.crc32(key.encode()) % 2])]


def pad_batch(waveforms: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.tensor([len(waveform) for waveform in waveforms])
    return torch.nn.utils.rnn.pad_sequence(list(waveforms), batch_first=True), lengths


def unbatch_times(syllables: Syllables) -> list[np.ndarray]:
    """A (syllable, 3) array of start, nucleus and end times for each item."""
    times = torch.stack([syllables.start, syllables.nucleus, syllables.end], 2).cpu().numpy()
    return [item[:count] for item, count in zip(times, syllables.counts.tolist(), strict=True)]


def compute_agreement(first: Sequence[np.ndarray], second: Sequence[np.ndarray], tolerance: float) -> float:
    """The share of syllables whose three times match within `tolerance`. Each recording is a (syllable, 3) array."""
    pairs = zip(first, second, strict=True)
    match_count = sum((np.abs(a[:, None] - b).max(2) <= tolerance).any(1).sum() for a, b in pairs)
    return match_count / max(sum(map(len, first)), sum(map(len, second)), 1)


def run_unbatched_encoder(encoder: Any, model: Syllabifier, waveform: torch.Tensor) -> Syllables:
    """The procedure of findsylls 3.3.0: all layers of a transformers `encoder`, then `model`'s stages on the host."""
    hidden = encoder(waveform[None].to(encoder.device), output_hidden_states=True).hidden_states[9].cpu()
    frames = Frames(hidden, torch.tensor([hidden.size(1)]), 50.0, 0.0125)
    syllables = model.segmenter(model.cue(frames))
    return syllables._replace(embeddings=model.pooler(frames, syllables))


def measure_time(function: Callable[[], object], max_seconds: float = 3.0) -> float:
    """The minimum wall time of up to seven calls. No call starts after `max_seconds`."""
    durations: list[float] = []
    while len(durations) < 7 and sum(durations) < max_seconds:
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations)


def format_f1_scores(scores: dict[str, Any]) -> str:
    return " / ".join(f"{100 * scores[level]['f1']:.1f}" for level in LEVELS)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(format_cell, cells))} |"


def format_header(*cells: object) -> str:
    return f"{format_row(*cells)}\n|{'---|' * len(cells)}"


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def print_header(*cells: object) -> None:
    print(format_header(*cells), flush=True)
