"""Writers of the corpus's files. Each is atomic, so an interrupted recipe resumes by skipping the files that exist."""

from collections.abc import Iterable
from pathlib import Path

import av
from praatio import textgrid
from torch import Tensor

from findsylls import SAMPLE_RATE
from findsylls.annotations.phones import Alphabet, Sonority, classify_sonority
from findsylls.io.atomic import atomic_write
from findsylls.io.tiers import Interval


def write_audio(path: Path, waveform: Tensor, bit_rate: int | None) -> None:
    """Encode a 16 kHz mono waveform as Opus at `bit_rate` bit/s, or as 16-bit FLAC if `bit_rate` is None."""
    container, codec = ("flac", "flac") if bit_rate is None else ("opus", "libopus")
    with atomic_write(path) as temporary_path, av.open(temporary_path, "w", container) as file:
        stream = file.add_stream(codec, SAMPLE_RATE, layout="mono", bit_rate=bit_rate or 0)
        frame = av.AudioFrame.from_ndarray(waveform[None].numpy(), "flt", "mono")
        frame.rate = SAMPLE_RATE
        file.mux(stream.encode(frame) + stream.encode())


def write_textgrid(path: Path, tiers: dict[str, list[Interval]], sample_count: int) -> None:
    end = max(sample_count / SAMPLE_RATE, *(intervals[-1].end for intervals in tiers.values()))
    document = textgrid.Textgrid(0, end)
    for name, intervals in tiers.items():
        document.addTier(textgrid.IntervalTier(name, intervals, 0, end))
    with atomic_write(path) as temporary_path:
        document.save(str(temporary_path), "short_textgrid", includeBlankSpaces=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_vowels(directory: Path, alphabet: Alphabet) -> None:
    """List the nucleus labels of the TextGrids in `directory` in its vowels.txt."""
    tiers = (textgrid.openTextgrid(str(path), False).getTier("phones") for path in directory.glob("*.TextGrid"))
    # V is a vowel in SAMPA, but a consonant in EmoDB, the only set with SAMPA labels.
    labels = sorted({phone.label for tier in tiers for phone in tier.entries} - {"V"})
    classes = zip(labels, classify_sonority(labels, alphabet), strict=True)
    write_lines(directory / "vowels.txt", (label for label, sonority in classes if sonority == Sonority.NUCLEUS))
