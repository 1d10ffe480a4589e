"""Plots of a recording with its predicted and reference syllables."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from findsylls import SAMPLE_RATE, InputError
from findsylls.annotations.intervals import get_bounds
from findsylls.annotations.pairing import find_annotations
from findsylls.annotations.tier_selection import find_tiers_by_level, get_speech_intervals
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.data.loading import load_items
from findsylls.evaluation.matching import ScoringOptions, align_level
from findsylls.evaluation.references import AnnotationOptions, Reference, build_reference
from findsylls.inference.chunking import ChunkSchedule
from findsylls.inference.loop import run_inference
from findsylls.io.annotation import read_tiers
from findsylls.io.audio import load_audio
from findsylls.io.outputs import check_output_file, write_output_file
from findsylls.io.results import Failure, Result
from findsylls.io.tiers import Interval, Tier
from findsylls.jobs import models
from findsylls.model.syllabifier import Syllabifier
from findsylls.tagger import TagDecoder

DEFAULT_SECONDS, MAX_SECONDS = 10, 120
_COLORS = {"hit": "#0072B2", "error": "#D55E00", "line": "#555555", "span": "#EEEEEE", "vowel": "#F0E442"}
_TRACK_COLORS = {"nucleus": "#009E73", "boundary": "#CC79A7", "speech": "#BBBBBB"}
_LABEL_STYLES = ((9, 0, 0.68), (7, 0, 0.68), (7, 90, 0.5), (5.5, 90, 0.5))  # font size, rotation and y, by preference


def plot(
    model: Syllabifier,
    waveform: Tensor,
    reference: Reference | None = None,
    start: float = 0.0,
    end: float | None = None,
    scoring_options: ScoringOptions | None = None,
    words: Sequence[Tier] = (),
) -> Figure:
    """Plot the waveform, spectrogram, cue and syllables from `start` to `end` seconds (by default `start + 10`).

    With a `reference`, its syllables and vowels are drawn too, and hits and errors are coloured.
    """
    end = _validate_range(start, end)
    first, last = ChunkSchedule(model.declarations).get_sample_range(start, end)
    return _draw_figure(model, waveform[first:last], first / SAMPLE_RATE, reference, start, end, scoring_options, words)


def plot_file(
    path: Any,
    out: str | Path | None = None,
    model: models.ModelLike = None,
    *,
    item_id: str | None = None,
    start: float = 0.0,
    end: float | None = None,
    reference: str | Path | None = None,
    annotation_options: AnnotationOptions | None = None,
    channel: int | None = None,
    device: str | None = None,
) -> Figure:
    """`plot` for one item of any input. Of a file, only the samples that affect the plotted range are decoded.

    Args:
        out: an image file to save the figure to.
        item_id: the id or file name of the item, if `path` has several.
        start, end: seconds from the start of the item. The time axis is that of its file.
        reference: an annotation file. By default it is the one with the name of the audio file, if that is readable.
    """
    end = _validate_range(start, end)
    item = _select_item(CorpusIndex(path), item_id)
    if out is not None:
        check_output_file(Path(out), "picture", [item.file, reference])
    loaded, offset = models.load_model(model, device), item.start or 0.0
    first, last = ChunkSchedule(loaded.declarations).get_sample_range(start, end)
    audio = _load_excerpt(item._replace(channel=item.channel or channel), first, last)
    annotation = Path(reference) if reference else None
    if annotation is None and isinstance(item.source, Path):
        annotation = find_annotations([item.source], None, corrected=True).get(item.source)
    options, logger = annotation_options or AnnotationOptions(), logging.getLogger("findsylls")
    has_options = options != AnnotationOptions()
    if has_options and annotation is None:
        raise InputError(f"{item.file}: the tier options need an annotation; name one with --reference.")
    expected, words = None, []
    try:
        if annotation:
            words = find_tiers_by_level(tiers := read_tiers(annotation, Path(item.file)), "words")
            expected = build_reference(annotation, tiers, options)
            for warning in expected.warnings:
                logger.warning(f"{annotation}: {warning}")
    except InputError as error:
        if has_options or (reference and not words):
            raise
        logger.warning(f"plotted without a reference: {error}")
    start, end = offset + start, offset + end
    figure = _draw_figure(loaded, audio, offset + first / SAMPLE_RATE, expected, start, end, None, words)
    if out is not None:
        _save_figure(figure, Path(out))
    return figure


def _select_item(inputs: CorpusIndex, item_id: str | None) -> AudioItem:
    matches, failures = [], list(map(str, inputs.failures))
    for item in inputs.iter_items():
        if isinstance(item, Failure):
            failures.append(item.message)
        elif item_id in (None, item.id, item.file, Path(item.file).name):
            matches.append(item)
        if len(matches) > 1:
            raise InputError(f"{item.file}: the input has several items; select one by its id with --item.")
    if not matches:
        summary = "The input has no audio." if item_id is None else f"No item has the id {item_id!r}."
        raise InputError("\n".join([*failures, summary]))
    return matches[0]


def _load_excerpt(item: AudioItem, first: int, last: int) -> Tensor:
    """The item's samples from `first` to `last`, at 16 kHz."""
    if isinstance(item.source, Path):
        start, end = ((item.start or 0.0) + sample / SAMPLE_RATE for sample in (first, last))
        return load_audio(item.source, item.channel, start, min(end, item.end or end))
    samples = np.concatenate([np.zeros(0, np.float32), *next(load_items([item])).blocks])
    return torch.from_numpy(soxr.resample(samples, item.sample_rate, SAMPLE_RATE)[first:last])


def _validate_range(start: float, end: float | None) -> float:
    """Return `end`, or its default."""
    end = start + DEFAULT_SECONDS if end is None else end
    if not 0 <= start < end <= start + MAX_SECONDS or start > 1e6:
        raise InputError(f"Cannot show start={start} to end={end}: expected a range of at most {MAX_SECONDS} s.")
    return end


def _save_figure(figure: Figure, path: Path) -> None:
    with write_output_file(path, "picture") as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=130)


@torch.no_grad()
def _draw_figure(
    model: Syllabifier,
    excerpt: Tensor,
    offset: float,
    reference: Reference | None,
    start: float,
    end: float,
    scoring_options: ScoringOptions | None,
    words: Sequence[Tier],
) -> Figure:
    """`excerpt` is the waveform from `offset` seconds on."""
    end = min(end, offset + len(excerpt) / SAMPLE_RATE)
    samples = excerpt[int((start - offset) * SAMPLE_RATE) : max(int((end - offset) * SAMPLE_RATE), 0)].float().cpu()
    if len(samples) < 160:
        raise InputError(f"Cannot show start={start}: it is past the end of the recording.")
    (result,) = run_inference(model, [AudioItem("waveform", excerpt.detach().float().cpu().numpy())])
    if isinstance(result, Failure):
        raise InputError(result.message)
    result = result._replace(
        times=result.times + offset, vowels=None if result.vowels is None else result.vowels + offset
    )

    names = ["amplitude", "frequency\n(kHz)", "probability" if isinstance(model.segmenter, TagDecoder) else "cue"]
    names += ["predicted", *["reference"] * bool(reference), *(tier.name for tier in words)]
    heights = [1.6, 3, 1.8, *[0.9] * (len(names) - 3)]
    figure = Figure(figsize=(12, 0.6 + 0.62 * sum(heights)), layout="constrained")
    waveform_axis, spectrogram_axis, cue_axis, *tier_axes = figure.subplots(
        len(names), sharex=True, height_ratios=heights
    )
    for axis, name in zip(figure.axes, names, strict=True):
        axis.set_xlim(start, end)
        axis.set_ylabel(name, rotation=0, ha="right", va="center", parse_math=False)
    tier_axes[-1].set_xlabel("time (s)")
    tier_axes[-1].ticklabel_format(axis="x", useOffset=False)

    waveform_axis.plot(
        start + np.arange(len(samples)) / SAMPLE_RATE, samples.numpy(), color=_COLORS["line"], linewidth=0.4
    )
    _draw_spectrogram(spectrogram_axis, samples, start)
    _draw_cue(cue_axis, model, excerpt, offset)
    labels = _draw_tiers(tier_axes, result, reference, words, scoring_options or ScoringOptions())
    legend = {"vowel": "vowel"} if result.vowels is not None or (reference and reference.phones) else {}
    legend |= {"hit": "hit", "error": "insertion or miss"} if reference else {}
    if legend:
        handles = [Patch(color=_COLORS[key], label=label) for key, label in legend.items()]
        figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
    figure.draw_without_rendering()  # the space for labels is known only after layout
    for axis, intervals in zip(tier_axes, labels, strict=True):
        _draw_labels(axis, intervals)
    return figure


def _draw_spectrogram(axis: Axes, samples: Tensor, start: float) -> None:
    """A wide-band spectrogram with pre-emphasis, as is conventional in phonetics."""
    hop = max(16, len(samples) // 3000)
    emphasized = samples[1:] - 0.97 * samples[:-1]
    spectra = torch.stft(emphasized, 256, hop, 128, torch.hann_window(128), pad_mode="constant", return_complex=True)
    level = 20 * spectra.abs().clamp(min=1e-9).log10().numpy()
    extent = (start, start + len(samples) / SAMPLE_RATE, 0, SAMPLE_RATE / 2000)
    axis.imshow(level - level.max(), origin="lower", aspect="auto", cmap="Greys", vmin=-60, vmax=0, extent=extent)


def _draw_cue(axis: Axes, model: Syllabifier, excerpt: Tensor, offset: float) -> None:
    frames = model.frontend(excerpt[None].to(model.device), torch.tensor([len(excerpt)]).to(model.device))
    frames = frames if model.cue is None else model.cue(frames)
    times = offset + frames.offset + np.arange(frames.values.size(1)) / frames.rate
    first, last = times.searchsorted(axis.get_xlim())
    visible = slice(max(first - 1, 0), last + 1)
    times, values = times[visible], frames.values[0, visible].float().cpu().numpy()
    if values.shape[1] > 4:  # the segmenter's input is a feature vector, not a cue
        axis.imshow(values.T, origin="lower", aspect="auto", extent=(times[0], times[-1], 0, values.shape[1]))
    elif isinstance(model.segmenter, TagDecoder):
        for track, (name, color) in zip(values.T, _TRACK_COLORS.items(), strict=False):
            axis.plot(times, track, linewidth=1, color=color, label=name)
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        axis.plot(times, values, linewidth=1)


def _draw_tiers(
    axes: list[Axes], result: Result, reference: Reference | None, words: Sequence[Tier], options: ScoringOptions
) -> list[Sequence[Interval]]:
    """Draw the predictions, the reference and the word tiers. Returns the labelled intervals of each axis."""
    starts, nuclei, ends = result.times.T
    _draw_spans(axes[0], result.times[:, ::2], result.vowels)
    axes[0].scatter(nuclei, np.full(len(nuclei), 0.2), 12, _COLORS["line"], zorder=3)
    labels: list[Sequence[Interval]] = [list(map(Interval, starts, ends, result.ipa or []))]
    if reference:
        labels.append(reference.syllables or [])
        _draw_spans(axes[1], get_bounds(labels[1]), get_bounds(reference.nuclei or []))
        for first, last in reference.skipped:
            axes[1].axvspan(first, last, fill=False, hatch="//", edgecolor="#BBBBBB")
        for level in ("boundary", "nucleus"):
            if alignment := align_level(level, result.times, reference, options):
                _draw_hits(axes[0], level, alignment.predicted, alignment.predicted_hit)
                _draw_hits(axes[1], level, alignment.expected, alignment.expected_hit)
    for axis, tier in zip(axes[len(labels) :], words, strict=True):
        labels.append(get_speech_intervals(tier))
        _draw_spans(axis, get_bounds(labels[-1]), None)
    return labels


def _draw_spans(axis: Axes, spans: np.ndarray, vowels: np.ndarray | None) -> None:
    start, end = axis.get_xlim()
    axis.set(ylim=(0, 1), yticks=[])
    for bounds, height, kind in ((spans, 1.0, "span"), (vowels, 0.4, "vowel")):
        if bounds is not None:
            bars = [(first, last - first) for first, last in bounds.tolist() if last > start and first < end]
            axis.broken_barh(bars, (0, height), color=_COLORS[kind], linewidth=0)
    axis.vlines(spans[(spans >= start) & (spans <= end)], 0, 1, _COLORS["line"], linewidth=0.8)


def _draw_hits(axis: Axes, level: str, spans: np.ndarray, is_hit: np.ndarray) -> None:
    times, colors = spans.mean(1), np.where(is_hit, _COLORS["hit"], _COLORS["error"]).tolist()
    if level == "boundary":
        axis.vlines(times, 0, 1, colors, linewidth=1.8)
    else:
        axis.scatter(times, np.full(len(times), 0.2), 22, colors, zorder=4)


def _draw_labels(axis: Axes, intervals: Sequence[Interval]) -> None:
    """Draw each label in the first of `_LABEL_STYLES` that fits its interval, or omit it."""
    (start, end), extent = axis.get_xlim(), axis.get_window_extent()
    for first, last, label in intervals:
        first, last = max(first, start), min(last, end)
        width = (last - first) / (end - start) * extent.width
        if width < 6:
            continue
        text = axis.text((first + last) / 2, 0, " ".join(label.split()), ha="center", va="center", parse_math=False)
        for size, rotation, y in _LABEL_STYLES:
            text.set(size=size, rotation=rotation, y=y, in_layout=False, zorder=5)
            box = text.get_window_extent()
            if box.width <= width - 1 and box.height <= extent.height:
                break
        else:
            text.remove()
