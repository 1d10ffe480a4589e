"""Recordings to syllables, and syllables to tables and tiers."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from findsylls import SAMPLE_RATE, InputError
from findsylls.annotations.labels import TierKind
from findsylls.annotations.pairing import find_annotations
from findsylls.annotations.speakers import read_speakers
from findsylls.annotations.tier_kinds import parse_tier_kind
from findsylls.annotations.tier_selection import OUTPUT_TIER_SUFFIX
from findsylls.annotations.within import constrain_to_speakers
from findsylls.data.discovery import CorpusIndex
from findsylls.io.annotation import read_tiers, write_tiers
from findsylls.io.outputs import check_output_directory, check_output_file
from findsylls.io.paths import make_output_paths
from findsylls.io.results import Result
from findsylls.io.tables import Table, build_syllable_table, write_jsonl
from findsylls.io.tiers import Interval, Tier
from findsylls.jobs import models
from findsylls.jobs.runtime import PartialFailureError, RuntimeOptions, check_has_inputs, reject_options, run_items

if TYPE_CHECKING:
    import pandas


class Results:
    """The lazy iterable that `syllabify` returns. Each iteration runs the model again.

    Attributes:
        errors: a message for each input that failed.
    """

    def __init__(
        self,
        corpus: CorpusIndex,
        model: models.ModelLike,
        within: Sequence[str],
        tier_kind: TierKind | None,
        annotations: str | Path | None,
        channel: int | str | None,
        skip_errors: bool,
        runtime_options: RuntimeOptions,
    ) -> None:
        check_has_inputs(corpus)
        if within and corpus.dataset is not None:
            raise InputError("`within` needs files, by whose names the annotations are found, not audio in memory.")
        self._corpus, self._model, self._within, self._channel = corpus, model, within, channel
        self._tier_kind, self._skip_errors, self._runtime_options = tier_kind, skip_errors, runtime_options
        self.files = corpus.list_files()
        self._annotations = find_annotations(self.files, annotations, False, within) if within else {}
        self.errors: list[str] = []

    def __iter__(self) -> Iterator[Result]:
        for results in self._iter_item_results():
            yield from results
        self._raise_errors()

    def to_table(self) -> Table:
        """A row for each syllable."""
        return build_syllable_table(result._replace(embeddings=None) for result in self)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each syllable."""
        return self.to_table().to_pandas()

    def save(self, out: str | Path, elan: bool = False) -> list[Path]:
        """Write `FILE.csv` or `FILE.jsonl`, or into a directory a TextGrid (or an ELAN file) for each item.

        Returns the files written. An existing annotation is never replaced: the new one gets another name.
        """
        out = Path(out)
        if out.is_dir() or not (out.suffix[1:].isalpha() or out.is_file()):
            written = self._save_annotations(out, ".eaf" if elan else ".TextGrid")
        elif out.suffix.lower() not in (".csv", ".jsonl") or elan:
            raise InputError(f"{out}: --out is FILE.csv, FILE.jsonl, or a directory for TextGrids or ELAN files.")
        else:
            check_output_file(out, "syllables", [*self.files, *self._corpus.paths])
            results = [result._replace(embeddings=None) for group in self._iter_item_results() for result in group]
            if results and out.suffix.lower() == ".csv":  # if everything failed, an existing file is kept
                build_syllable_table(results).to_csv(out, "syllables")
            elif results:
                write_jsonl(out, results)
            written = [out] if results else []
        self._raise_errors()
        return written

    def _raise_errors(self) -> None:
        if self.errors and not self._skip_errors:
            raise PartialFailureError(self.errors)

    def _iter_item_results(self) -> Iterator[list[Result]]:
        self.errors = list(map(str, self._corpus.failures))
        annotations = {file: self._annotations.get(file) for file in self.files if self._within}
        speakers = read_speakers(annotations, self._within, self.errors, self._tier_kind)
        if self._within and not speakers:
            return
        model = models.load_model(self._model, self._runtime_options.device)
        items = (item for item in self._corpus.iter_items() if not self._within or item.file in speakers)
        item_count = self._corpus.get_item_count()
        for results in run_items(model, items, self._channel, self._runtime_options, self.errors, item_count):
            first = results[0]
            try:
                yield constrain_to_speakers(results, speakers[first.file]) if self._within else results
            except InputError as error:
                self.errors.append(f"{first.file}: {error}")

    def _save_annotations(self, directory: Path, suffix: str) -> list[Path]:
        check_output_directory(directory)
        targets = dict(zip(self.files, make_output_paths(self.files, directory, suffix), strict=True))
        written = []
        for results in self._iter_item_results():
            file, item_id = Path(results[0].file), results[0].id
            # An id may contain anything, but the output must be a visible file in `directory`.
            target = targets[file] if item_id is None else directory / (re.sub(r"^\.|[^\w .#-]", "_", item_id) + suffix)
            try:
                original = self._annotations.get(file)
                existing_names = {tier.name for tier in read_tiers(original, file)} if original else set()
                tiers = [tier for result in results for tier in _build_tiers(result, existing_names)]
                written.append(write_tiers(target, tiers, file, original))
            except (OSError, InputError) as error:
                self.errors.append(f"{target}: {getattr(error, 'strerror', error)}")
        return written


def syllabify(
    paths: Any,
    model: models.ModelLike = None,
    *,
    within: str | Sequence[str] = (),
    tier_kind: str | None = None,
    annotations: str | Path | None = None,
    channel: int | str | None = None,
    sample_rate: int = SAMPLE_RATE,
    skip_errors: bool = False,
    runtime_options: RuntimeOptions | None = None,
) -> Results:
    """Find the syllables in recordings: an iterable with a `Result` for each, in order.

    >>> (result,) = syllabify("samples/speech.flac")
    >>> result.file, result.times.shape
    ('samples/speech.flac', (56, 3))

    Args:
        paths: files, directories, globs, manifests or shards; a data set; or waveforms. See `CorpusIndex`.
        model: a `Syllabifier`, a preset's name, or a saved model's directory.
        within: names or patterns of tiers. Syllables then lie only inside their labelled intervals, and each
            speaker gets a separate result.
        tier_kind: "words", "utterances" or "turns", to override the detected kind of those tiers.
        annotations: the directory of the files with those tiers, if they are not beside the recordings.
        channel: the channel to read, counting from 1; or "each", for a result for each channel's own speaker.
        sample_rate: of waveforms that do not state their own.
        skip_errors: only list failures in `.errors`. Otherwise they raise `PartialFailureError` at the end.
    """
    corpus, within = CorpusIndex(paths, sample_rate), [within] if isinstance(within, str) else within
    kind = parse_tier_kind(tier_kind, within, "--within")
    if not within:
        reject_options("without --within", {"--annotations": annotations})
    return Results(corpus, model, within, kind, annotations, channel, skip_errors, runtime_options or RuntimeOptions())


def _build_tiers(result: Result, existing_names: set[str]) -> list[Tier]:
    """The tiers of one result, in the time of its file. Unlabelled syllables, nuclei and vowels are numbered alike."""
    result, offset = result.select(result.times[:, 2] > result.times[:, 0]), result.offset or 0.0
    numbers = [str(number) for number in range(1, len(result.times) + 1)]
    levels: dict[str, Any] = {
        "syllables": (result.times[:, ::2], numbers if result.labels is None else result.labels),
        "nuclei": (result.times[:, [1, 1]], numbers),
        "vowels": (result.vowels, numbers),
    }
    if result.letters is not None:
        levels["ipa"] = (result.times[:, ::2], result.ipa)
    prefix = f"{result.speaker} - " if result.speaker else ""
    suffix = OUTPUT_TIER_SUFFIX if existing_names & {prefix + level for level in levels} else ""
    tiers = []
    for level, (spans, labels) in levels.items():
        if spans is not None:
            rows = zip(((spans + offset).round(6) if offset else spans).tolist(), labels, strict=True)
            is_point = level == "nuclei"
            intervals = [
                Interval(start, end, label) for (start, end), label in rows if label and (end > start or is_point)
            ]
            end = max([offset + result.duration, *(interval.end for interval in intervals[-1:])])
            tiers.append(Tier(prefix + level + suffix, is_point, 0.0, end, intervals, unedited=True))
    return tiers
