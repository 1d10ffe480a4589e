"""Speech rate and rhythm, from a model's syllables or from a syllable tier."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from findsylls import SAMPLE_RATE, InputError
from findsylls.annotations.labels import TierKind
from findsylls.annotations.pairing import find_annotations, group_annotation_versions
from findsylls.annotations.speakers import read_speakers
from findsylls.annotations.tier_kinds import log_non_speech_labels, parse_tier_kind
from findsylls.annotations.tier_selection import require_annotation
from findsylls.data.discovery import CorpusIndex
from findsylls.evaluation.references import AnnotationOptions
from findsylls.io.annotation import ANNOTATION_SUFFIXES
from findsylls.io.outputs import check_output_file
from findsylls.io.paths import find_files
from findsylls.io.tables import Table
from findsylls.jobs import models
from findsylls.jobs.runtime import PartialFailureError, RuntimeOptions, reject_options, run_items
from findsylls.measures.rate import Rate, measure_rate
from findsylls.measures.rhythm import Rhythm, measure_rhythm
from findsylls.measures.selection import Selection, SyllableSource, select_rows
from findsylls.measures.syllable_tiers import read_syllable_tiers

_COLUMNS = ("file", "id", "offset", "speaker", "label", "start", "end", *Rate._fields, *Rhythm._fields, "overlap_time")


def rates(
    paths: Any,
    model: models.ModelLike = None,
    *,
    tier: str | Sequence[str] = (),
    by_speaker: bool = False,
    tier_kind: str | None = None,
    annotation_options: AnnotationOptions | None = None,
    annotations: str | Path | None = None,
    min_pause: float = 0.3,
    channel: int | str | None = None,
    sample_rate: int = SAMPLE_RATE,
    out: str | Path | None = None,
    errors: list[str] | None = None,
    runtime_options: RuntimeOptions | None = None,
) -> Table:
    """Count syllables and pauses, and measure rate and rhythm: a row for each file, speaker or interval.

    >>> rates("samples/speech.flac").to_pandas().syllables.tolist()
    [56]

    Args:
        paths: any input that `syllabify` takes.
        tier: names or patterns of tiers whose labelled intervals each get a row.
        by_speaker: pool those intervals into a row for each speaker: a tier, or a label in a tier of turns.
        tier_kind: "words", "utterances" or "turns", to override the detected kind of those tiers.
        annotation_options: if its `syllable_tier` is set, that tier is measured and no model is run.
        min_pause: the minimum duration of a pause, in seconds.
        channel: the channel to read, counting from 1; or "each", for one speaker in each channel.
        sample_rate: of waveforms that do not state their own.
        out: a CSV file to write the table to.
        errors: a list that receives a message for each failed file. Without it, failures raise
            `PartialFailureError` after all other files are done.
    """
    if not 0 <= min_pause <= 3600:
        raise InputError(f"min_pause={min_pause} is outside the range 0 to 3600 seconds.")
    tier_names = [tier] if isinstance(tier, str) else tier
    annotation_options, runtime_options = annotation_options or AnnotationOptions(), runtime_options or RuntimeOptions()
    uses_model = annotation_options.syllable_tier is None
    kind = parse_tier_kind(tier_kind, tier_names, "--tier")
    if (
        annotation_options.word_tier is not None
        or annotation_options.words
        or annotation_options.reviewed
        or annotation_options.speakers
    ):
        raise InputError("The options word_tier, words, reviewed and speakers apply only to scoring and training.")
    if uses_model:
        phone_options = {"--phone-tier": annotation_options.phone_tier, "--vowels": annotation_options.vowels}
        reject_options("without --syllable-tier", phone_options)
        if not tier_names:
            unused = {"--annotations": annotations, "--by-speaker": by_speaker and channel != "each"}
            reject_options("without --tier or --syllable-tier", unused)
    else:
        has_model = models.to_model_spec(model) != models.ModelSpec()
        model_options = {"a model or its stages": has_model, "a channel": channel, "--device": runtime_options.device}
        reject_options("with --syllable-tier, which runs no model", model_options)
    corpus = CorpusIndex(paths, sample_rate)
    if (corpus.archives or corpus.dataset is not None) and (tier_names or not uses_model):
        raise InputError("--tier and --syllable-tier need audio files, not archives or data sets.")
    if not uses_model and any(item.start or item.end for item in corpus.items.values()):
        raise InputError("--syllable-tier measures entire files, but the manifest lists segments.")
    files, missing = corpus.list_files(), corpus.failures
    syllable_names = [] if annotation_options.syllable_tier is None else [annotation_options.syllable_tier]
    annotation_files = {}
    if not uses_model and not files:  # a syllable tier needs no audio
        reject_options("without recordings", {"--annotations": annotations})
        candidates, missing = find_files(corpus.paths, ANNOTATION_SUFFIXES)
        files = [versions[0] for versions in group_annotation_versions(candidates, syllable_names)]
        annotation_files = {file: file for file in files}
    elif not uses_model:
        annotation_files = find_annotations(files, annotations, True, syllable_names)
    messages = list(map(str, missing))
    if not files and not corpus:
        raise PartialFailureError(messages or ["no recordings were named."])
    if out is not None:
        check_output_file(Path(out), "rates", [*files, *corpus.paths])

    paired = {file: annotation_files.get(file) for file in files}
    speakers = {}
    if tier_names:  # they may be in another version than the syllables
        transcripts = annotation_files | find_annotations(files, annotations, not uses_model, tier_names)
        versions = {file: transcripts.get(file) for file in files}
        speakers = read_speakers(versions, tier_names, messages, kind, by_speaker)
        paired = {file: annotation for file, annotation in paired.items() if str(file) in speakers}
    recordings: Iterable[list[SyllableSource]] = ()
    has_inputs = bool(paired) or corpus.dataset is not None
    if not uses_model:
        recordings = _iter_syllable_tiers(paired, annotation_options, messages)
    elif has_inputs:
        items = (item for item in corpus.iter_items() if not tier_names or item.file in speakers)
        loaded = models.load_model(model, runtime_options.device)
        recordings = (
            list(map(SyllableSource.from_result, results))
            for results in run_items(loaded, items, channel, runtime_options, messages, corpus.get_item_count())
        )

    rows = []
    for sources in recordings:
        name = sources[0].result.file
        try:
            selections = select_rows(sources, speakers.get(name, ()), by_speaker)
            rows += [_measure_selection(selection, min_pause) for selection in selections]
        except InputError as error:
            messages.append(f"{name}: {error}")
    has_column = {
        "id": any(row["id"] not in (None, row["file"]) for row in rows),
        "offset": any(row["offset"] is not None for row in rows),
        "speaker": by_speaker or any(row["speaker"] for row in rows),
        "label": bool(tier_names) and not by_speaker,
        "overlap_time": any(row["overlap_time"] for row in rows),
    }
    columns = [column for column in _COLUMNS if has_column.get(column, True)]
    table = Table(columns, [[row[column] for column in columns] for row in rows])
    if out is not None and has_inputs and (rows or not messages):  # if everything failed, an existing file is kept
        table.to_csv(out, "rates")
    if errors is not None:
        errors += messages
    elif messages:
        raise PartialFailureError(messages)
    return table


def _iter_syllable_tiers(
    annotations: dict[Path, Path | None], options: AnnotationOptions, errors: list[str]
) -> Iterator[list[SyllableSource]]:
    """Each recording's syllable tiers. The tiers that were read are logged, and failures are appended to `errors`."""
    file_counts, labels = Counter[str](), set[str]()
    for file, annotation in annotations.items():
        try:
            sources = read_syllable_tiers(file, require_annotation(annotation), options)
        except InputError as error:
            errors.append(str(error) if str(error).startswith(str(file)) else f"{file}: {error}")
            continue
        file_counts[", ".join(repr(tier.name) for source in sources for tier in source.tiers)] += 1
        labels.update(interval.label for source in sources for interval in source.tiers[0].intervals)
        yield sources
    for names, count in file_counts.items():
        logging.getLogger("findsylls").info(f"syllables and vowels read in {count} files from the tiers {names}")
    log_non_speech_labels(labels, TierKind.SYLLABLES)


def _measure_selection(selection: Selection, min_pause: float) -> dict[str, Any]:
    result, intervals = selection.result, selection.intervals.tolist()
    values = (
        *(result.file, result.id, result.offset, selection.speaker, selection.label, *selection.bounds),
        *measure_rate(result.times, intervals, min_pause),
        *measure_rhythm(result.times, selection.vowels, intervals, min_pause),
        selection.overlap_time,
    )
    rounded = (round(value, 4) if isinstance(value, float) else value for value in values)
    return dict(zip(_COLUMNS, rounded, strict=True))
