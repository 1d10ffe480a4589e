"""Fine-tuning of a tagger on annotated recordings, with an evaluation on a held-out split."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from findsylls import SAMPLE_RATE, InputError
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.data.loading import load_items
from findsylls.evaluation.annotated_corpus import AnnotatedCorpus
from findsylls.evaluation.matching import LEVELS, ScoringOptions, compute_scores, count_matches
from findsylls.evaluation.references import AnnotationOptions
from findsylls.io.outputs import check_model_directory
from findsylls.jobs import models
from findsylls.jobs.evaluate import pair_inputs
from findsylls.jobs.runtime import RuntimeOptions, run_model, suppress_lightning_logs

if TYPE_CHECKING:
    from findsylls.model.syllabifier import Syllabifier
    from findsylls.training.corpus import Example


@dataclass(frozen=True)
class FinetuneResult:
    """`before` and `after` are the F1 of each annotated level on the held-out split."""

    model: "Syllabifier"
    verdict: str  # "better", "worse", or "no different" where the change is within a few errors
    before: dict[str, float]
    after: dict[str, float]
    trained_seconds: float
    held_out_seconds: float
    warnings: list[str]
    errors: list[str]


def finetune(
    folder: Any,
    out: str | Path | None = None,
    model: models.ModelLike = None,
    *,
    steps: int = 300,
    annotations: str | Path | None = None,
    annotation_options: AnnotationOptions | None = None,
    channel: int | None = None,
    overwrite: bool = False,
    runtime_options: RuntimeOptions | None = None,
) -> FinetuneResult:
    """Adapt `tagger`, `tagger-large` or `units` to annotated recordings, holding a fifth of them out to score it.

    Args:
        folder: any input that `evaluate` takes. If a manifest lists segments of a file, only those are used.
        out: a directory to save the model in. A model that got worse is not saved.
        steps: optimizer steps. The default suits a few minutes of speech; raise it for more.
        overwrite: allow `out` to contain an earlier saved model.
    """
    from findsylls.training.finetune import check_trainable, finetune_model

    if not 1 <= steps <= 1_000_000:
        raise InputError(f"steps={steps} is outside the range 1 to 1,000,000.")
    runtime_options = runtime_options or RuntimeOptions()
    inputs = CorpusIndex(folder)
    if out is not None:
        check_model_directory(Path(out), overwrite, [*inputs.paths, annotations, *models.get_model_files(model)])
    original = models.load_model(model, runtime_options.device)
    check_trainable(original)
    annotated, recordings, pairs = pair_inputs(inputs, annotations, annotation_options)
    annotated.check_options()
    by_item = {(recordings[name][0].file, recordings[name][0].id): annotation for name, annotation in pairs.items()}
    items = (item for item in inputs.iter_items() if isinstance(item, AudioItem) and (item.file, item.id) in by_item)
    training, held_out = _split_examples(_load_examples(items, by_item, annotated, channel))
    if sum(example.reference.seconds for example in training) < 1:
        summary = f"{', '.join(map(str, inputs.paths)) or 'data set'}: there is less than a second of annotated speech."
        raise InputError("\n".join([summary, *annotated.errors, *annotated.get_warnings()]))
    with suppress_lightning_logs():
        adapted = finetune_model(
            original,
            training,
            steps,
            device=original.device,
            enable_progress_bar=runtime_options.progress and sys.stderr.isatty(),
        )
    before, after = _count_matches(original, held_out), _count_matches(adapted.to(original.device), held_out)

    f1 = [
        {level: float(compute_scores(c)["f1"]) for level, c in zip(LEVELS, counts, strict=True) if c.any()}
        for counts in (before, after)
    ]
    fewer_errors, total = int(before[:2, 1:].sum() - after[:2, 1:].sum()), int(before[:2].sum())
    verdict = (
        "no different" if abs(fewer_errors) <= max(3, 0.005 * total) else "better" if fewer_errors > 0 else "worse"
    )
    if out is not None and verdict != "worse":
        adapted.save_pretrained(out)
    seconds = [sum(example.reference.seconds for example in part) for part in (training, held_out)]
    return FinetuneResult(
        adapted, verdict, f1[0], f1[1], seconds[0], seconds[1], annotated.get_warnings(), annotated.errors
    )


def _load_examples(
    items: Iterable[AudioItem], annotations: Mapping[Any, Path], annotated: AnnotatedCorpus, channel: int | None
) -> list["Example"]:
    """Load the whole recording of each item. `annotations` is keyed by an item's `file` and `id`."""
    import torch

    from findsylls.model.validation import resample
    from findsylls.training.corpus import Example

    examples = []
    whole_items = (item._replace(start=None, end=None, channel=item.channel or channel) for item in items)
    for _, item, blocks, _ in load_items(whole_items):
        assert isinstance(item, AudioItem)
        reference = annotated.get_reference(annotation := annotations[item.file, item.id])
        try:
            if not (intervals := reference.syllables or reference.nuclei):  # the speech would be trained as silence
                raise InputError(f"{annotation}: no interval has a label, and blank ones are pauses.")
            waveform = torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *blocks]))
            if item.sample_rate != SAMPLE_RATE:
                waveform = resample(waveform[None], torch.tensor([len(waveform)]), item.sample_rate, SAMPLE_RATE)[0][0]
            if max(interval.start for interval in intervals) > len(waveform) / SAMPLE_RATE:
                raise InputError(f"{annotation}: its labels extend past the end of {item.label}.")
            examples.append(Example(waveform, reference.crop(0.0, len(waveform) / SAMPLE_RATE)))
        except InputError as error:
            annotated.errors.append(str(error))
    return examples


def _split_examples(examples: list["Example"]) -> tuple[list["Example"], list["Example"]]:
    """Hold out every fifth recording, or with fewer than ten the last fifth of each one's syllables."""
    if len(examples) >= 10:
        return [example for index, example in enumerate(examples) if index % 5 != 2], examples[2::5]
    training, held_out = [], []
    for example in examples:
        reference = example.reference
        intervals = reference.syllables or reference.nuclei or []
        split_time = intervals[len(intervals) * 4 // 5].start - (0.0 if reference.syllables else 0.05)
        training.append(example._replace(reference=reference.crop(reference.start, split_time)))
        held_out.append(example._replace(reference=reference.crop(split_time, reference.end)))
    return training, held_out


def _count_matches(model: "Syllabifier", examples: Sequence["Example"]) -> np.ndarray:
    items = [AudioItem("held-out example", example.waveform.numpy()) for example in examples]
    results: Any = run_model(model, items, RuntimeOptions())  # valid arrays cannot fail
    pairs = zip(results, examples, strict=True)
    return np.sum([count_matches(result.times, example.reference, ScoringOptions()) for result, example in pairs], 0)
