"""Scoring models and prediction tables against annotations."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.data.manifests import is_manifest
from findsylls.evaluation.annotated_corpus import AnnotatedCorpus
from findsylls.evaluation.audit import ERROR_LABELS
from findsylls.evaluation.matching import ScoringOptions
from findsylls.evaluation.references import PATH_SPEAKERS, AnnotationOptions
from findsylls.evaluation.report import Report, System
from findsylls.io.annotation import write_tiers
from findsylls.io.outputs import check_output_directory, check_output_file
from findsylls.io.paths import Paths, make_output_paths, to_path_list
from findsylls.io.results import PER_SYLLABLE_FIELDS, Failure, Result
from findsylls.io.tables import read_predictions
from findsylls.io.tiers import Interval, Tier
from findsylls.jobs import models
from findsylls.jobs.runtime import RuntimeOptions, reject_options, run_items

_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")
_Recordings = dict[str, list[AudioItem]]  # the items of each recording, by the name that pairs it with an annotation


def evaluate(
    paths: Any,
    model: models.ModelLike | Sequence[models.ModelLike] = None,
    *,
    predictions: Paths = (),
    annotations: str | Path | None = None,
    annotation_options: AnnotationOptions | None = None,
    scoring_options: ScoringOptions | None = None,
    resamples: int = 1000,
    audit: bool = False,
    channel: int | None = None,
    sample_rate: int = SAMPLE_RATE,
    per_file: str | Path | None = None,
    error_tiers: str | Path | None = None,
    runtime_options: RuntimeOptions | None = None,
) -> Report:
    """Score one or more models, or any tool's predictions, on annotated recordings.

    Inputs that cannot be read are listed in the report's `errors`, and the others are scored.

    Args:
        paths: any input that `syllabify` takes. A file is paired with an annotation by its name, and other audio by
            its id. If a manifest lists segments of a file, only those segments are scored.
        model: a `Syllabifier`, a preset's name or a saved model's directory; or a list of those, to compare them.
        predictions: CSV files with the columns file, start and end, and optionally nucleus and ipa.
        annotations: the directory of the annotations, if it is not that of the recordings.
        resamples: the number of bootstrap resamples for the confidence intervals.
        audit: also report the worst files, and the contexts and times of errors.
        sample_rate: of waveforms that do not state their own.
        per_file: a CSV file to write each file's counts to.
        error_tiers: a directory to write a copy of each annotation to, with a tier of each system's errors.
    """
    if not 0 <= resamples <= 100_000:
        raise InputError(f"resamples={resamples} is outside the range 0 to 100000.")
    tables, runtime_options = [Path(path) for path in to_path_list(predictions)], runtime_options or RuntimeOptions()
    model_list: list[Any] = list(model) if isinstance(model, list | tuple) else [] if model is None else [model]
    model_list = model_list or ([] if tables else [None])
    scoring_options, speakers = scoring_options or ScoringOptions(), annotation_options and annotation_options.speakers
    if not model_list:
        model_options = {"--channel": channel, "--device": runtime_options.device, "--speakers": speakers}
        reject_options("with only --predictions, for which no model is run", model_options)
    inputs = CorpusIndex(paths, sample_rate)
    if per_file is not None:
        check_output_file(Path(per_file), "scores", [*tables, *inputs.paths])
    if error_tiers is not None:
        check_output_directory(Path(error_tiers))
    corpus, recordings, pairs = pair_inputs(inputs, annotations, annotation_options, needs_audio=bool(model_list))
    _set_column_speakers(corpus, {pairs[name]: recordings[name] for name in pairs})
    corpus.check_options(scoring_options.regions)

    systems = []
    for entry in model_list:
        loaded, start_time = models.load_model(entry, runtime_options.device), time.perf_counter()
        names = {(item.file, item.id): name for name in pairs for item in recordings[name]}
        items = (item for item in inputs.iter_items() if isinstance(item, AudioItem) and (item.file, item.id) in names)
        parts = defaultdict(list)
        for (result,) in run_items(loaded, items, channel, runtime_options, corpus.errors, len(names)):
            parts[names[result.file, result.id]].append(result)
        seconds = sum(result.duration for results in parts.values() for result in results)
        speed = seconds / (time.perf_counter() - start_time)
        complete = [name for name in parts if len(parts[name]) == len(recordings[name])]
        results = {pairs[name]: _merge_segments(parts[name])._replace(file=name) for name in complete}
        letters = getattr(loaded.codebook, "letters", None)
        unit_ipa = None if letters is None else loaded.decode_units(range(len(letters)))
        systems.append(System(models.get_model_name(entry), results, speed, unit_ipa))
    for table in tables:
        by_name = {result.file: result for result in read_predictions(table)}
        results = {annotation: by_name[name] for name, annotation in corpus.pair_by_name(list(by_name)).items()}
        systems.append(System(str(table), results))

    if tables:  # they may have paired further annotations
        corpus.check_options(scoring_options.regions)
    first_results = [result for system in systems for result in islice(system.results.values(), 1)]
    if first_results and all(result.embeddings is None and result.units is None for result in first_results):
        reject_options("without a model that has embeddings or units", {"--speakers": speakers})

    report = Report(corpus, systems, scoring_options, resamples, audit)
    if per_file is not None:
        report.build_per_file_table().to_csv(per_file, "scores")
    if error_tiers is not None:
        _write_error_tiers(report, Path(error_tiers))
    return report


def pair_inputs(
    inputs: CorpusIndex,
    annotations: str | Path | None,
    annotation_options: AnnotationOptions | None,
    needs_audio: bool = True,
) -> tuple[AnnotatedCorpus, _Recordings, dict[str, Path]]:
    """Return the annotations, restricted to any listed segments, and each recording's items and annotation."""
    if annotations is None and inputs.dataset is not None:
        raise InputError("A data set or a waveform needs `annotations`: a directory of files named after its ids.")
    corpus = AnnotatedCorpus(_list_search_paths(inputs), annotations, annotation_options)
    recordings = _group_items(inputs, corpus.errors if needs_audio else [])
    has_segments = any(item.start or item.end for items in recordings.values() for item in items)
    pairs = corpus.pair_by_name(list(recordings)) if needs_audio or has_segments else {}
    for name, annotation in pairs.items() if has_segments else ():
        segments = [(item.start or 0.0, item.end or np.inf) for item in recordings[name]]
        corpus.restrict_reference(annotation, np.array(segments))
    return corpus, recordings, pairs


def _list_search_paths(inputs: CorpusIndex) -> list[str | Path]:
    """Where to look for annotations: the given paths, with manifests replaced by their audio files."""
    paths = [path for path in inputs.paths if not (is_manifest(Path(path)) or Path(path, "wav.scp").is_file())]
    return paths if paths == inputs.paths else [*paths, *inputs.list_files()]


def _group_items(inputs: CorpusIndex, errors: list[str]) -> _Recordings:
    """The items of each recording, without their audio. The message of each failure is appended to `errors`."""
    # A directory without audio is no failure here, because it may contain annotations.
    errors += (failure.message for failure in inputs.failures if not Path(failure.file).is_dir())
    recordings: _Recordings = defaultdict(list)
    for item in inputs.iter_items():
        if isinstance(item, Failure):
            errors.append(item.message)
        else:
            name = str(item.source if isinstance(item.source, Path) else item.id)
            recordings[name].append(item._replace(source=b"", metadata=_select_scalars(item.metadata)))
    for name in [name for name, items in recordings.items() if len({item.channel for item in items}) > 1]:
        errors.append(f"{name}: several channels are listed, but an annotation is scored against one.")
        del recordings[name]
    return recordings


def _select_scalars(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """The columns that can name a speaker. Others may be large."""
    return {name: value for name, value in (metadata or {}).items() if isinstance(value, str | Integral)}


def _set_column_speakers(corpus: AnnotatedCorpus, items_by_annotation: dict[Path, list[AudioItem]]) -> None:
    """Take the speakers from a column of the input, unless the options take them from the paths."""
    column = corpus.annotation_options.speakers
    if column in PATH_SPEAKERS:
        return
    columns, has_column = (column,) if column else _SPEAKER_COLUMNS, False
    for annotation, items in items_by_annotation.items():
        segments = defaultdict(list)
        for item in items:
            values = ((item.metadata or {}).get(name) for name in columns)
            if speaker := next((str(value) for value in values if value is not None), ""):
                segments[speaker].append((item.start or 0.0, item.end or np.inf))
        if segments or column:
            corpus.set_speakers(annotation, segments)
        has_column |= bool(segments)
    if column and not has_column:
        raise InputError(f"speakers={column!r} is neither a column of the input nor one of {', '.join(PATH_SPEAKERS)}.")


def _merge_segments(results: list[Result]) -> Result:
    """One result in the time of the file. Where segments overlap, the one that starts first is used."""
    parts, end = [], 0.0
    for result in sorted(results, key=lambda result: result.offset or 0.0):
        offset = result.offset or 0.0
        vowels = None if result.vowels is None else result.vowels + offset
        shifted = result._replace(times=result.times + offset, vowels=vowels, offset=None)
        parts.append(shifted.select(shifted.times[:, 1] >= end))
        end = max(end, offset + result.duration)
    fields = {name: [getattr(part, name) for part in parts] for name in PER_SYLLABLE_FIELDS}
    arrays: dict[str, Any] = {name: np.concatenate(values) for name, values in fields.items() if values[0] is not None}
    return parts[0]._replace(duration=end, **arrays)


def _write_error_tiers(report: Report, directory: Path) -> None:
    errors = [report.get_error_times(index) for index in range(len(report.systems))]
    targets = make_output_paths(report.files, directory, ".errors.TextGrid")
    for index, (annotation, reference) in enumerate(zip(report.files, report.references, strict=True)):
        tiers = []
        for system, system_errors in zip(report.systems, errors, strict=True):
            points = []  # Praat allows only one point at each time
            for seconds, group in groupby(system_errors[index], lambda error: error.time):
                label = "; ".join(f"{ERROR_LABELS[error.kind]} {error.context}".strip() for error in group)
                points.append(Interval(seconds, seconds, label))
            name = "errors" if len(errors) == 1 else f"errors of {system.name}"
            tiers.append(Tier(name, True, reference.start, reference.end, points))
        write_tiers(targets[index], tiers, Path(report.results[0][index].file), annotation)
