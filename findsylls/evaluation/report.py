"""The scores of one or more systems on annotated recordings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from findsylls import InputError
from findsylls.evaluation import unit_scores
from findsylls.evaluation.annotated_corpus import AnnotatedCorpus, get_set_names
from findsylls.evaluation.audit import DetectionError, count_error_contexts, find_errors
from findsylls.evaluation.letter_errors import RATE_NAMES, count_letter_errors, transcribe_references
from findsylls.evaluation.matching import COUNT_NAMES, LEVELS, ScoringOptions, compute_scores, count_matches
from findsylls.io.results import Result
from findsylls.io.tables import Table

if TYPE_CHECKING:
    import pandas

_MAX_WORST_FILES = 10


class System(NamedTuple):
    name: str
    results: dict[Path, Result]  # by annotation file
    speed: float | None = None  # audio duration divided by processing time
    unit_ipa: Sequence[str] | None = None  # the transcription of each unit id


class Report:
    """The result of `findsylls.evaluate`. For comparability, only files with a result from every system are scored.

    Attributes:
        errors: a message for each file that could not be read.
        warnings: messages that say how the annotations were read and what was skipped.
    """

    def __init__(
        self,
        corpus: AnnotatedCorpus,
        systems: Sequence[System],
        scoring_options: ScoringOptions,
        resamples: int = 1000,
        audit: bool = False,
    ) -> None:
        self.corpus, self.systems, self.scoring_options = corpus, systems, scoring_options
        self.resamples, self.audit = resamples, audit
        self.errors, self.warnings = list(dict.fromkeys(corpus.errors)), corpus.get_warnings()
        self.files = [path for path in corpus.annotations if all(path in system.results for system in systems)]
        if not self.files:
            summary = "Nothing could be scored: no recording has a usable annotation of the same name."
            raise InputError("\n".join([summary, *self.errors, *self.warnings]))
        self.sets = np.array(get_set_names(self.files))
        self.references = [corpus.get_reference(path) for path in self.files]
        self.results = [[system.results[path] for path in self.files] for system in systems]
        self.counts = np.array(  # (system, file, level, count)
            [
                [
                    count_matches(*pair, scoring_options)
                    for pair in zip(self._get_times(index), self.references, strict=True)
                ]
                for index in range(len(systems))
            ]
        )
        self._tokens = [self._label_tokens(results) for results in self.results]
        for tokens in filter(None, self._tokens):
            if reason := unit_scores.describe_missing_speakers(unit_scores.concatenate_tokens(tokens)):
                self.warnings.append(
                    f"{reason}. They come from a column `speaker`, from tier names, or from --speakers."
                )
        if resamples and len(self.files) < 2:
            self.warnings.append("no confidence interval: the bootstrap resamples files, and only one was scored")
        self.warnings = list(dict.fromkeys(self.warnings))
        self.untranscribed: list[dict[str, str]] = []
        self._letter_counts = self._count_letter_errors()

    def to_dict(self) -> dict[str, Any]:
        """A JSON-serializable dict with the first system's scores, and every system's under `systems`."""
        summaries = self.summarize()
        return summaries[0] | {
            "systems": summaries,
            "protocol": asdict(self.scoring_options),
            "tiers": [{"names": list(names), "files": count} for names, count in self.corpus.count_tier_sets().items()],
            "unannotated_seconds": sum(reference.skipped_seconds for reference in self.references),
            "untranscribed": self.untranscribed,
            "unpaired": self.corpus.unpaired,
            "unedited": list(map(str, self.corpus.unedited)),
            "errors": self.errors,
        }

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each system and file."""
        return self.build_per_file_table().to_pandas()

    def summarize(self) -> list[dict[str, Any]]:
        """For each system: the pooled scores, the scores of each set, and the mean of the sets.

        `f1_interval` is a 95% bootstrap interval over files. Each system after the first also has `f1_gain`, its
        difference from the first, with a paired bootstrap interval. An interval needs two or more files.
        """
        resampled, set_names = self._compute_bootstrap_f1(), np.unique(self.sets).tolist()
        groups = [np.arange(len(self.files)), *(np.flatnonzero(self.sets == name) for name in set_names)]
        summaries: list[dict[str, Any]] = []
        for index, system in enumerate(self.systems):
            pooled, *by_set = self._score_groups(index, groups)
            summary = {"name": system.name, **pooled, "speed": system.speed}
            file_counts = self.counts[index].any(2).sum(0)
            for level, f1, file_count in zip(LEVELS, np.moveaxis(resampled, -1, 0), file_counts, strict=True):
                if (scores := summary[level]) and self.resamples:
                    scores["f1_interval"] = _compute_confidence_interval(f1[:, index], file_count)
                    if index:
                        scores["f1_gain"] = scores["f1"] - summaries[0][level]["f1"]
                        scores["f1_gain_interval"] = _compute_confidence_interval(f1[:, index] - f1[:, 0], file_count)
            summary["sets"] = dict(zip(set_names, by_set, strict=True))
            summary["mean_of_sets"] = {
                name: _compute_mean([scores[name] for scores in by_set if scores[name] is not None])
                for name in (*LEVELS, *self._letter_counts[index])
            }
            summaries.append(summary | self._build_audit(index) if self.audit else summary)
        return summaries

    def get_error_times(self, system: int = 0) -> list[list[DetectionError]]:
        """Each file's missed and inserted nuclei and boundaries, in time order."""
        pairs = zip(self._get_times(system), self.references, strict=True)
        return [find_errors(times, reference, self.scoring_options) for times, reference in pairs]

    def build_per_file_table(self) -> Table:
        header = ["file", "set", "system", *(f"{level}_{name}" for level in LEVELS for name in ("f1", *COUNT_NAMES))]
        rows = []
        for system, results, system_counts in zip(self.systems, self.results, self.counts, strict=True):
            for result, set_name, file_counts in zip(results, self.sets.tolist(), system_counts, strict=True):
                row = [result.file, set_name, system.name]
                for counts in file_counts:
                    row += [round(float(compute_scores(counts)["f1"]), 4) if counts.any() else None, *counts.tolist()]
                rows.append(row)
        return Table(header, rows)

    def _get_times(self, system: int) -> list[np.ndarray]:
        return [result.times for result in self.results[system]]

    def _label_tokens(self, results: list[Result]) -> list[unit_scores.Tokens]:
        """Each file's tokens, or none for a system without units and embeddings."""
        if results[0].units is None and results[0].embeddings is None:
            return []
        pairs = zip(results, self.references, strict=True)
        return [unit_scores.label_tokens(result.times, result.units, reference) for result, reference in pairs]

    def _score_groups(self, system: int, groups: list[np.ndarray]) -> list[dict[str, Any]]:
        """The pooled scores of each group of file indices."""
        pairs = list(zip(self.results[system], self.references, strict=True))
        masks = [reference.is_annotated(result.times) for result, reference in pairs]
        has_units, has_embeddings = pairs[0][0].units is not None, pairs[0][0].embeddings is not None
        tokens = self._tokens[system]
        summaries = []
        for files in groups:
            seconds = float(np.sum([self.references[file].seconds for file in files]))
            summary: dict[str, Any] = {}
            for level, counts in zip(LEVELS, self.counts[system, files].sum(0), strict=True):
                ratios = {name: float(value) for name, value in compute_scores(counts).items()}
                summary[level] = ratios | dict(zip(COUNT_NAMES, counts.tolist(), strict=True)) if counts.any() else None
            summary["files"] = len(files)
            summary["tokens_per_second"] = sum(int(masks[file].sum()) for file in files) / max(seconds, 1e-9)
            for name, letter_counts in self._letter_counts[system].items():
                edits, letters = letter_counts[files].sum(0).tolist()
                summary[name] = edits / letters if letters else None
            if tokens:
                pooled, quality = unit_scores.concatenate_tokens([tokens[file] for file in files]), {}
                if has_units:
                    quality = unit_scores.compute_unit_quality(pooled, seconds)
                    quality["adjusted_mutual_information"] = unit_scores.compute_adjusted_mutual_information(pooled)
                    quality["pair_f1"] = unit_scores.compute_pair_f1(pooled)
                if has_embeddings:
                    vectors = np.concatenate([np.asarray(pairs[file][0].embeddings)[masks[file]] for file in files])
                    quality["nearest_neighbour"] = unit_scores.compute_nearest_neighbour_accuracy(pooled, vectors)
                summary["units"] = {name: None if math.isnan(value) else value for name, value in quality.items()}
            summaries.append(summary)
        return summaries

    def _compute_bootstrap_f1(self) -> np.ndarray:
        """Pooled F1 as (resample, system, level). All systems use the same resamples."""
        generator, size = np.random.default_rng(0), len(self.files)
        by_file = self.counts.swapaxes(0, 1).reshape(size, -1).astype(float)
        weights = (np.bincount(generator.integers(size, size=size), minlength=size) for _ in range(self.resamples))
        totals = [file_weights @ by_file for file_weights in weights]
        return compute_scores(np.reshape(totals, (self.resamples, *self.counts[:, 0].shape)))["f1"]

    def _build_audit(self, system: int) -> dict[str, Any]:
        results, totals = self.results[system], self.counts[system].sum(1)
        f1 = compute_scores(totals)["f1"]
        worst_files = [
            {"file": results[file].file, "f1": float(f1[file]), "errors": int(totals[file, 1:].sum())}
            for file in np.argsort(f1, kind="stable")
            if totals[file].any()
        ]
        contexts = count_error_contexts(self._get_times(system), self.references, self.scoring_options)
        error_times = [
            {"file": result.file, **error._asdict()}
            for result, errors in zip(results, self.get_error_times(system), strict=True)
            for error in errors
        ]
        return {"audit": {"worst_files": worst_files[:_MAX_WORST_FILES], **contexts}, "error_times": error_times}

    def _count_letter_errors(self) -> list[dict[str, np.ndarray]]:
        """For each system and each rate that it has: (file, 2) edits and reference letters, zero if untranscribed."""
        predictions = [_get_transcriptions(*pair) for pair in zip(self.systems, self.results, strict=True)]
        expected = self._transcribe_references() if any(predictions) else {}
        counts = [{name: np.zeros((len(self.files), 2), int) for name in names} for names in predictions]
        for system, results, rates, totals in zip(self.systems, self.results, predictions, counts, strict=True):
            for name, ipa in rates.items():
                try:
                    for index, letters in expected.items():
                        mask = self.references[index].is_annotated(results[index].times + self.scoring_options.shift)
                        totals[name][index] = count_letter_errors(ipa[index], mask, letters)
                except InputError as error:
                    totals[name][:] = 0
                    self.warnings.append(f"no {name} for {system.name}: predicted {error}")
        return counts

    def _transcribe_references(self) -> dict[int, str]:
        """The reference letters by file index. Other files are listed in `untranscribed` and `warnings`."""
        by_directory, transcriptions = defaultdict(list), dict[int, str]()
        for index, path in enumerate(self.files):
            by_directory[path.parent].append(index)
        for directory, indices in by_directory.items():
            outcomes = dict(
                zip(indices, transcribe_references([self.references[index] for index in indices]), strict=True)
            )
            transcriptions |= {index: letters for index, letters in outcomes.items() if isinstance(letters, str)}
            if failed := [index for index in indices if index not in transcriptions]:
                self.untranscribed += [
                    {"file": str(self.files[index]), "reason": str(outcomes[index])} for index in failed
                ]
                summary = f"no letter error rate for {len(failed)} of {len(indices)} files"
                self.warnings.append(f"{directory}: {summary}: {outcomes[failed[0]]}")
        return transcriptions


def _get_transcriptions(system: System, results: list[Result]) -> dict[str, list[Sequence[str]]]:
    """For each rate that `system` supports, the predicted IPA of each syllable of each file."""
    direct = [result.ipa for result in results if result.ipa is not None]
    decoded = [
        [system.unit_ipa[unit] for unit in result.units.tolist()]
        for result in results
        if system.unit_ipa is not None and result.units is not None
    ]
    return {name: list(ipa) for name, ipa in zip(RATE_NAMES, (direct, decoded), strict=True) if ipa}


def _compute_confidence_interval(samples: np.ndarray, file_count: int) -> list[float] | None:
    return np.quantile(samples, [0.025, 0.975]).tolist() if file_count > 1 else None


def _compute_mean(scores: list[Any]) -> Any:
    """The mean of rates, or of the precision, recall and F1 of a level; `None` if there are no `scores`."""
    if scores and isinstance(scores[0], dict):
        return {name: _compute_mean([score[name] for score in scores]) for name in ("precision", "recall", "f1")}
    return float(np.mean(scores)) if scores else None
