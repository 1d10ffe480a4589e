"""torchmetrics classes. Their results are independent of batching and of the number of DDP ranks."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat, rank_zero_warn

from findsylls import SAMPLE_RATE, InputError
from findsylls.annotations.intervals import get_bounds
from findsylls.evaluation import unit_scores
from findsylls.evaluation.letter_errors import count_letter_errors, transcribe_references
from findsylls.evaluation.matching import COUNT_NAMES, ScoringOptions, compute_scores, count_matches
from findsylls.evaluation.references import Reference
from findsylls.io.tiers import Interval
from findsylls.tensors.batch import Syllables

Target = Sequence[Reference] | Syllables


class _SyllableMetric(Metric):
    """All subclasses accept `update(preds, target, lengths)`, so that one `MetricCollection` can hold them.

    The state has a row for each item: its rank, a hash that identifies it, and `width` integer counts.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, state_name: str, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # MetricCollection shares states that are equal after the first batch, unless their names differ.
        self._state_name, self._width = state_name, width
        self.add_state(state_name, [], "cat")

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # Without this, a rank with no batches would contribute a float tensor to an integer all-gather.
        getattr(self, self._state_name).append(torch.zeros(0, dtype=torch.long, device=self.device))
        super().sync(*args, **kwargs)

    def _append_counts(self, counts: Sequence[Any], preds: Syllables, identities: Sequence[Reference | int]) -> None:
        rank = (
            torch.distributed.get_rank()
            if torch.distributed.is_available() and torch.distributed.is_initialized()
            else 0
        )
        items = zip(identities, preds.counts.tolist(), counts, strict=True)
        rows = [(rank, _hash_item(identity, syllable_count), *row) for identity, syllable_count, row in items]
        getattr(self, self._state_name).append(torch.as_tensor(np.array(rows, np.int64), device=self.device).flatten())

    def _gather_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The (item, width) counts of all ranks, and a mask that is false for the items that a sampler repeated."""
        rows = _concatenate_state(getattr(self, self._state_name), np.int64).reshape(-1, 2 + self._width)
        return rows[:, 2:], ~_find_sampler_repeats(rows[:, 0], rows[:, 1])

    def _sum_counts(self) -> Tensor:
        counts, mask = self._gather_counts()
        return torch.as_tensor(counts[mask].sum(0), device=self.device)


class _DetectionMetric(_SyllableMetric):
    """`update(preds, target)`: `target` is one `Reference` for each item, or batched `Syllables`.

    `compute()` gives the counts, precision, recall, F1, over-segmentation and R-value, under keys such as
    `boundary_f1`. The arguments are those of `matching.ScoringOptions`.
    """

    level: str

    def __init__(
        self,
        tolerance: float = 0.05,
        shift: float = 0.0,
        inside_speech: bool = False,
        regions: bool = False,
        **kwargs: Any,
    ) -> None:
        state_name = f"counts_{self.level}_{tolerance}_{shift}_{inside_speech}_{regions}".replace(".", "_")
        super().__init__(state_name, len(COUNT_NAMES), **kwargs)
        self.scoring_options = ScoringOptions(tolerance, shift, inside_speech, regions)

    def update(self, preds: Syllables, target: Target, lengths: Tensor | None = None) -> None:
        references = _to_references(target)
        pairs = zip(_unbatch_times(preds), references, strict=True)
        counts = [count_matches(*pair, self.scoring_options, [self.level])[0] for pair in pairs]
        self._append_counts(counts, preds, references)

    def compute(self) -> dict[str, Tensor]:
        counts = self._sum_counts()
        scores = compute_scores(counts.cpu().numpy())
        ratios = {name: torch.tensor(float(value), device=self.device) for name, value in scores.items()}
        results = ratios | dict(zip(COUNT_NAMES, counts, strict=True))
        return {f"{self.level}_{name}": value for name, value in results.items()}


class NucleusScore(_DetectionMetric):
    """A nucleus is a hit if it lies within the tolerance of a reference vowel. Matching is one-to-one."""

    level = "nucleus"


class BoundaryScore(_DetectionMetric):
    """Boundaries are all distinct starts and ends.

    >>> preds = Syllables(torch.tensor([[1.0]]), torch.tensor([[1.1]]), torch.tensor([[1.3]]), torch.tensor([1]))
    >>> BoundaryScore()(preds, preds._replace(end=preds.end + 0.1))["boundary_f1"]
    tensor(0.5000)
    """

    level = "boundary"


class SpanScore(_DetectionMetric):
    """A span is a hit if both edges are within the tolerance, and a substitution if it only overlaps."""

    level = "span"


class TokenRate(_SyllableMetric):
    """Syllables per second of audio: of `lengths` samples if given, or else of the annotated intervals."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("tokens_and_samples", 2, **kwargs)

    def update(self, preds: Syllables, target: Target | None = None, lengths: Tensor | None = None) -> None:
        if lengths is not None:
            counts = list(zip(preds.counts.tolist(), lengths.tolist(), strict=True))
            self._append_counts(counts, preds, lengths.tolist() if target is None else _to_references(target))
            return
        if target is None or isinstance(target, Syllables):
            raise ValueError("TokenRate needs the audio duration: pass `lengths`, or references as `target`.")
        counts = [
            (reference.is_annotated(times).sum(), round(reference.seconds * SAMPLE_RATE))
            for times, reference in zip(_unbatch_times(preds), target, strict=True)
        ]
        self._append_counts(counts, preds, target)

    def compute(self) -> Tensor:
        tokens, samples = self._sum_counts()
        return tokens * SAMPLE_RATE / samples.clamp(min=1)


class LetterErrorRate(_SyllableMetric):
    """The edit distance between predicted and reference IPA, divided by the number of reference letters.

    `update(preds, target)` takes one `Reference` for each item. A reference whose labels are neither IPA nor ARPAbet
    is skipped with a warning, and the rate is NaN if all are.

    Args:
        decode_units: a model's `decode_units`, to score the transcriptions of `preds.units` instead of `preds.ipa`.
    """

    higher_is_better = False

    def __init__(self, decode_units: Callable[[Tensor], list[str]] | None = None, **kwargs: Any) -> None:
        super().__init__("letter_counts" if decode_units is None else "unit_letter_counts", 2, **kwargs)
        self.decode_units = decode_units

    def update(self, preds: Syllables, target: Sequence[Reference], lengths: Tensor | None = None) -> None:
        counts = []
        for times, ipa, reference in zip(_unbatch_times(preds), self._get_transcriptions(preds), target, strict=True):
            (expected,) = transcribe_references([reference])
            if isinstance(expected, InputError):
                rank_zero_warn("LetterErrorRate skips references whose labels are neither IPA nor ARPAbet.")
                counts.append((0, 0))
            else:
                counts.append(count_letter_errors(ipa, reference.is_annotated(times), expected))
        self._append_counts(counts, preds, target)

    def compute(self) -> Tensor:
        edits, letters = self._sum_counts()
        return torch.where(letters > 0, edits / letters, torch.nan)

    def _get_transcriptions(self, preds: Syllables) -> list[list[str]]:
        if self.decode_units is None:
            return _require_field(preds, "ipa", "transcriber")
        rows = zip(_require_field(preds, "units", "codebook").cpu(), preds.counts.tolist(), strict=True)
        return [self.decode_units(units[:count]) for units, count in rows]


class _TokenMetric(_SyllableMetric):
    """`update(preds, target)`: `target` is one `Reference` for each item, with labelled syllables.

    Cross-speaker metrics take the speakers from the references, and are NaN with a warning if they have none.
    """

    tokens: list[Tensor]
    _required_field, _required_stage = "units", "codebook"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("item_sizes", 2, **kwargs)
        self.add_state("tokens", [], "cat")

    def update(self, preds: Syllables, target: Sequence[Reference], lengths: Tensor | None = None) -> None:
        _require_field(preds, self._required_field, self._required_stage)
        batch_units = [None] * len(target) if preds.units is None else preds.units.cpu().numpy()
        counts = []
        for times, units, reference in zip(_unbatch_times(preds), batch_units, target, strict=True):
            tokens = unit_scores.label_tokens(times, None if units is None else units[: len(times)], reference)
            self.tokens.append(torch.as_tensor(np.column_stack(tokens), device=self.device).flatten())
            counts.append((len(tokens.label), round(reference.seconds * SAMPLE_RATE)))
        self._append_counts(counts, preds, target)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        self.tokens.append(torch.zeros(0, dtype=torch.long, device=self.device))
        super().sync(*args, **kwargs)

    def _gather_token_mask(self) -> np.ndarray:
        counts, mask = self._gather_counts()
        return mask.repeat(counts[:, 0])

    def _gather_tokens(self, needs_speakers: bool = False) -> unit_scores.Tokens:
        unit, label, speaker, matched = (
            _concatenate_state(self.tokens, np.int64).reshape(-1, 4)[self._gather_token_mask()].T
        )
        tokens = unit_scores.Tokens(unit, label, speaker, matched.astype(bool))
        if needs_speakers and (reason := unit_scores.describe_missing_speakers(tokens)):
            rank_zero_warn(f"{type(self).__name__}: {reason}. Set `Reference.speaker`.")
        return tokens


class UnitQuality(_TokenMetric):
    """Purity, normalised mutual information and bitrate, with shuffled baselines for the first two."""

    def compute(self) -> dict[str, Tensor]:
        quality = unit_scores.compute_unit_quality(self._gather_tokens(), int(self._sum_counts()[1]) / SAMPLE_RATE)
        return {name: torch.tensor(value, device=self.device) for name, value in quality.items()}


class AdjustedMutualInformation(_TokenMetric):
    """Between units and labels: 0 for random units, whatever their number, and 1 if the units equal the labels."""

    def compute(self) -> Tensor:
        return torch.tensor(unit_scores.compute_adjusted_mutual_information(self._gather_tokens()), device=self.device)


class PairF1(_TokenMetric):
    """The F1 of "same unit" as a prediction of "same label", over pairs of tokens from different speakers."""

    def compute(self) -> Tensor:
        return torch.tensor(unit_scores.compute_pair_f1(self._gather_tokens(needs_speakers=True)), device=self.device)


class NearestNeighbour(_TokenMetric):
    """The fraction of tokens whose nearest embedding from another speaker has the same label. Needs no codebook."""

    vectors: list[Tensor]
    _required_field, _required_stage = "embeddings", "pooler"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("vectors", [], "cat")

    def update(self, preds: Syllables, target: Sequence[Reference], lengths: Tensor | None = None) -> None:
        super().update(preds, target)
        assert preds.embeddings is not None
        for times, vectors, reference in zip(
            _unbatch_times(preds), preds.embeddings.detach().float(), target, strict=True
        ):
            mask = torch.as_tensor(reference.is_annotated(times), device=vectors.device)
            self.vectors.append(vectors[: len(times)][mask].flatten().to(self.device))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        self.vectors.append(torch.zeros(0, device=self.device))
        super().sync(*args, **kwargs)

    def compute(self) -> Tensor:
        tokens, mask = self._gather_tokens(needs_speakers=True), self._gather_token_mask()
        vectors = _concatenate_state(self.vectors, np.float32).reshape(len(mask), -1 if len(mask) else 0)[mask]
        return torch.tensor(unit_scores.compute_nearest_neighbour_accuracy(tokens, vectors), device=self.device)


def _find_sampler_repeats(ranks: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A mask of the items with which `DistributedSampler` pads all ranks to one length, given in order of rank.

    Such an item is the last of a rank other than the first, and another rank has its original.
    """
    is_repeat = np.zeros(len(ranks), bool)
    sizes = np.unique(ranks, return_counts=True)[1]
    if len(set(sizes)) == 1:
        for index in np.cumsum(sizes)[:0:-1] - 1:
            if not ((hashes == hashes[index]) & (ranks != ranks[index]) & ~is_repeat).any():
                break  # the repeats are on the last ranks
            is_repeat[index] = True
    return is_repeat


def _hash_item(identity: Reference | int, syllable_count: int) -> int:
    """Predicted times are no part of the hash, because they can vary with the rest of the batch."""
    digest = hashlib.blake2b(str(syllable_count).encode(), digest_size=7)
    if isinstance(identity, Reference):
        digest.update(repr((identity.start, identity.end, identity.speaker)).encode())
        digest.update(get_bounds(identity.syllables or identity.nuclei or []).tobytes())
    else:
        digest.update(f" {identity}".encode())
    return int.from_bytes(digest.digest())


def _concatenate_state(state: Tensor | list[Tensor], dtype: type) -> np.ndarray:
    return dim_zero_cat(state).cpu().numpy().astype(dtype, copy=False) if len(state) else np.zeros(0, dtype)


def _require_field(preds: Syllables, field: str, stage: str) -> Any:
    if (value := getattr(preds, field)) is None:
        raise ValueError(f"preds.{field} is None: the model needs a {stage}.")
    return value


def _unbatch_times(syllables: Syllables) -> list[np.ndarray]:
    times = torch.stack([syllables.start, syllables.nucleus, syllables.end], 2).detach().cpu().numpy()
    return [row[:count] for row, count in zip(times, syllables.counts.tolist(), strict=True)]


def _to_references(target: Target) -> Sequence[Reference]:
    if not isinstance(target, Syllables):
        return target
    return [
        Reference(
            -np.inf,
            np.inf,
            syllables=[Interval(start, end, "") for start, _, end in times.tolist()],
            nuclei=[Interval(nucleus, nucleus, "") for nucleus in times[:, 1].tolist()],
        )
        for times in _unbatch_times(target)
    ]
