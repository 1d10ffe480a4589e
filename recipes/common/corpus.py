"""The training corpus of every model: recordings, derived speaking styles and non-speech sounds, cached on disk."""

import copy
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from torch.utils.data import DataLoader

from findsylls import SAMPLE_RATE, ipa, load_audio, training
from findsylls.evaluation.references import Reference, read_reference
from findsylls.io.atomic import atomic_write
from findsylls.training.corpus import ConcatenatedAudio, Example
from recipes.common import styles, synthesis
from recipes.common.transcripts import Transcripts

_RECORDINGS_PER_SHARD = 100
# The mean number of examples that each function adds for one copy of a labelled recording.
_STYLE_RATES = {
    styles.raise_pitch: 0.16,
    styles.isolate_syllables: 0.2,
    styles.make_citation_form: 0.25,
    styles.sustain_vowel: 0.07,
    styles.repeat_syllables: 0.08,
    styles.make_laugh: 0.025,
    styles.make_syllabic_nasal: 0.1,
}
_SYNTHESIS_RATES = {
    synthesis.synthesize_vowel: 0.02,
    synthesis.synthesize_laugh: 0.02,
    synthesis.synthesize_call: 0.025,
    synthesis.synthesize_line_noise: 0.02,
}
_SOUND_RATES = {"music": 0.09, "human": 0.07, "other": 0.12}
_MISLABELLED_SET = "mt-commonvoice"  # eSpeak misreads Maltese, so its labels have 30% too many syllables
_OTHER_LANGUAGE_COPIES = 3  # there is three times as much English as all other languages together


@dataclass(frozen=True)
class CorpusPaths:
    corpus: Path  # holds train/, unlabelled/ and noise/
    aligned: Path  # SET/NAME.TextGrid for the recordings unlabelled/SET/NAME.opus that recipes.data.align labelled
    sounds: Path  # holds train/music, train/human and train/other
    cache: Path


class Recording(NamedTuple):
    audio: Path
    annotation: Path | None

    @property
    def is_english(self) -> bool:
        return self.audio.parent.name.startswith("en-")


class Corpus(NamedTuple):
    """`splits` has the slice of `audio.segments` for each split, and `references` the validation split's labels."""

    audio: ConcatenatedAudio
    transcripts: Transcripts
    splits: dict[str, slice]
    references: list[Reference]


def is_held_out(path: Path) -> bool:
    """One speaker in twenty is for validation. A recording's name starts with its speaker."""
    return zlib.crc32(path.name.split("-")[0].encode()) % 20 == 0


def load_corpus(paths: CorpusPaths, splits: Sequence[str], device: torch.device) -> Corpus:
    """The concatenation of some of the splits "labelled", "unlabelled" and "validation", in that order."""
    shards, slices, segment_count = [], {}, 0
    for split in splits:
        split_shards = _load_cached(paths, split, partial(_build_split, paths, split))
        split_size = sum(len(audio.segments) for audio, *_ in split_shards)
        slices[split] = slice(segment_count, segment_count + split_size)
        shards += split_shards
        segment_count += split_size
    offsets = np.cumsum([0, *(len(audio.tracks) for audio, *_ in shards)]).tolist()
    spans = torch.cat(
        [transcripts.spans + offset for (_, transcripts, _), offset in zip(shards, offsets, strict=False)]
    )
    transcripts = Transcripts(spans, torch.cat([transcripts.letters for _, transcripts, _ in shards]))
    audio = ConcatenatedAudio.concatenate([audio.to(device) for audio, *_ in shards])
    return Corpus(
        audio, transcripts.to(device), slices, [reference for *_, references in shards for reference in references]
    )


def load_background_sounds(paths: CorpusPaths, device: torch.device) -> ConcatenatedAudio:
    """Music and noise to mix with the speech. Human sounds are left out, as they would be mostly repetitions."""

    def concatenate_sounds() -> ConcatenatedAudio:
        sounds = _load_sounds(paths, held_out=False)
        clips = sounds["music"] + 2 * sounds["other"]
        order = np.random.default_rng(0).permutation(len(clips))
        return ConcatenatedAudio.from_examples(synthesis.make_nonspeech(clips[index].numpy()) for index in order)

    return _load_cached(paths, "background", concatenate_sounds).to(device)


def load_example(recording: Recording) -> Example:
    """With normalized IPA as the labels of phones and syllables."""
    waveform = load_audio(recording.audio)
    if recording.annotation is None:
        waveform = _trim_by_energy(waveform)
        return Example(waveform, Reference(0.0, len(waveform) / SAMPLE_RATE))

    def convert_labels(intervals: Iterable[Any]) -> list[Any]:
        def convert(label: str) -> str:
            if recording.is_english:
                return "".join(ipa.ARPABET_TO_IPA[phone] for phone in label.lower().split())
            return label.replace("S", "ʃ").replace("Z", "ʒ")  # some labels keep eSpeak's ASCII mnemonics

        return [interval._replace(label=ipa.normalize_ipa(convert(interval.label))) for interval in intervals]

    reference = read_reference(recording.annotation)
    levels = {level: convert_labels(getattr(reference, level)) for level in ("syllables", "nuclei", "phones")}
    return Example(waveform, reference._replace(**levels).crop(0.0, len(waveform) / SAMPLE_RATE))


def _load_cached(paths: CorpusPaths, name: str, build: Callable[[], Any]) -> Any:
    """The cache's key covers the input files and the code that turns them into examples and targets."""
    sources = [*Path(__file__).parent.glob("*.py"), *Path(training.__file__).parent.glob("*.py"), Path(ipa.__file__)]
    inputs = [path for root in (paths.corpus, paths.aligned, paths.sounds) for path in root.glob("**/*.*")]
    versions = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sources + inputs)
    path = paths.cache / f"{name}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:8]}.pt"
    if not path.exists():
        with atomic_write(path) as temporary_path:
            torch.save(build(), temporary_path)
    return torch.load(path, mmap=True, weights_only=False)


def _map_in_processes(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The workers return tensors through shared memory, which holds a file descriptor until they are copied."""
    loader = DataLoader(items, None, num_workers=os.cpu_count(), collate_fn=function, multiprocessing_context="fork")
    return [copy.deepcopy(result) for result in loader]


def _list_recordings(paths: CorpusPaths, split: str) -> list[Recording]:
    recordings = [
        Recording(path, None if path.parent.name == _MISLABELLED_SET else path.with_suffix(".TextGrid"))
        for path in sorted(paths.corpus.glob("train/*/*.opus"))
    ]
    for path in sorted(paths.corpus.glob("unlabelled/*/*.opus")):
        annotation = paths.aligned / path.parent.name / f"{path.stem}.TextGrid"
        recordings.append(Recording(path, annotation if annotation.exists() else None))
    expected = {"labelled": (True, False), "unlabelled": (False, False), "validation": (True, True)}[split]
    return [entry for entry in recordings if (entry.annotation is not None, is_held_out(entry.audio)) == expected]


def _load_sounds(paths: CorpusPaths, held_out: bool) -> dict[str, list[torch.Tensor]]:
    """Clips of at most 5 s, by kind. A tenth of the files are for validation; ESC-10's fold 5 is for testing."""

    def read_sounds() -> dict[str, list[torch.Tensor]]:
        files = {kind: sorted((paths.sounds / "train" / kind).iterdir()) for kind in _SOUND_RATES}
        files["other"] += [path for path in sorted(paths.corpus.glob("noise/*/*")) if not path.name.startswith("5-")]
        sounds = {}
        for kind, all_files in files.items():
            selected = [path for index, path in enumerate(all_files) if (index % 10 == 1) == held_out]
            clips = (clip for audio in _map_in_processes(load_audio, selected) for clip in audio.split(5 * SAMPLE_RATE))
            sounds[kind] = [clip for clip in clips if len(clip) > 2000 and clip.any()]
        return sounds

    return _load_cached(paths, "validation-sounds" if held_out else "sounds", read_sounds)


def _build_split(paths: CorpusPaths, split: str) -> list[tuple[ConcatenatedAudio, Transcripts, list[Reference]]]:
    recordings, sounds = _list_recordings(paths, split), _load_sounds(paths, held_out=split == "validation")
    order = np.random.default_rng(0).permutation(len(recordings))

    def build_shard(first: int) -> tuple[ConcatenatedAudio, Transcripts, list[Reference]]:
        rng, examples = np.random.default_rng([zlib.crc32(split.encode()), first]), []
        for index in order[first : first + _RECORDINGS_PER_SHARD]:
            copy_count = 1 if recordings[index].is_english or split == "validation" else _OTHER_LANGUAGE_COPIES
            example = load_example(recordings[index])
            for _ in range(copy_count):
                examples += _derive_examples(example, sounds, rng) if example.reference.syllables else [example]
        examples = [examples[index] for index in rng.permutation(len(examples))]
        audio = ConcatenatedAudio.from_examples(examples, first)
        references = [example.reference for example in examples if split == "validation"]
        return audio, Transcripts.from_examples(examples, audio.segments[:, 0]), references

    return _map_in_processes(build_shard, range(0, len(recordings), _RECORDINGS_PER_SHARD))


def _derive_examples(
    example: Example, sounds: dict[str, list[torch.Tensor]], rng: np.random.Generator
) -> list[Example]:
    examples = [(styles.insert_pauses if rng.random() < 0.12 else styles.trim_silence)(example, rng)]
    examples += [derive(example, rng) for derive, rate in _STYLE_RATES.items() if rng.random() < rate]
    examples += [synthesize(rng) for synthesize, rate in _SYNTHESIS_RATES.items() if rng.random() < rate]
    for kind, rate in _SOUND_RATES.items():
        if rng.random() < rate:
            clip = sounds[kind][rng.integers(len(sounds[kind]))].numpy()
            speed = synthesis.draw_log_uniform(0.6, 1.6, rng) if kind == "other" else rng.uniform(0.75, 1.3)
            examples.append(synthesis.make_nonspeech(soxr.resample(clip, speed, 1)))
    return [example for example in examples if example is not None]


def _trim_by_energy(waveform: torch.Tensor) -> torch.Tensor:
    """A third of a crowd-sourced recording is silence. A quarter of a second of it stays at each end."""
    level = 10 * waveform.diff().unfold(0, 1600, 800).var(1).clamp(min=1e-12).log10()
    threshold = max(level.max() - 40, min(level.quantile(0.1) + 10, level.max() - 25))
    (loud,) = (level >= threshold).nonzero(as_tuple=True)
    return waveform[max(0, 800 * int(loud[0]) - 4000) : 800 * int(loud[-1]) + 6400]
