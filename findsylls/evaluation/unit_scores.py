"""Agreement of units and embeddings with reference syllable labels."""

import hashlib
import re
from typing import NamedTuple

import numpy as np

from findsylls.annotations.intervals import contains_times, get_bounds
from findsylls.evaluation.references import Reference

_UNLABELLED = -1
_UNKNOWN_SPEAKER = -1
_STRESS = re.compile(r"(?<=[A-Z]{2})[012]\b")
_MAX_QUERIES = 20_000
_MAX_BLOCK_ELEMENTS = 20_000_000


class Tokens(NamedTuple):
    """Predicted syllables, each with the label of the reference syllable that it overlaps most. All are (token,)."""

    unit: np.ndarray
    label: np.ndarray  # a hash of the label, or -1 in a pause
    speaker: np.ndarray  # a hash of the speaker's name, or -1 if it is unknown
    matched: np.ndarray  # whether the intersection over union with the reference syllable exceeds 0.5


def label_tokens(times: np.ndarray, units: np.ndarray | None, reference: Reference) -> Tokens:
    """The tokens for which `reference.is_annotated(times)` is true."""
    mask = reference.is_annotated(times)
    syllables = reference.syllables or []
    spans = get_bounds(syllables)
    labels, matched = [], []
    for start, _, end in times[mask].tolist():
        overlapping = syllables[spans[:, 1].searchsorted(start, "right") : spans[:, 0].searchsorted(end)]
        best = max(overlapping, key=lambda other: min(end, other.end) - max(start, other.start), default=None)
        labels.append(_UNLABELLED if best is None else _hash_text(_STRESS.sub("", best.label)))
        intersection = 0.0 if best is None else min(end, best.end) - max(start, best.start)
        matched.append(best is not None and 2 * intersection > max(end, best.end) - min(start, best.start))
    return Tokens(
        np.zeros(len(labels), np.int64) if units is None else units[mask].astype(np.int64),
        np.array(labels, np.int64),
        _find_speakers(times[mask, 1], reference),
        np.array(matched, bool),
    )


def describe_missing_speakers(tokens: Tokens) -> str | None:
    """Why the scores across speakers omit some or all `tokens`; `None` if they do not."""
    speakers = tokens.speaker[tokens.matched]
    if (count := len(np.unique(speakers[speakers != _UNKNOWN_SPEAKER]))) < 2:
        return f"scores across speakers are left out: they need 2 or more known speakers, and there are {count}"
    if unknown_count := (speakers == _UNKNOWN_SPEAKER).sum():
        return f"scores across speakers omit {unknown_count} of {len(speakers)} tokens, whose speaker is unknown"
    return None


def concatenate_tokens(parts: list[Tokens]) -> Tokens:
    return Tokens(*map(np.concatenate, zip(*parts, strict=True)))


def compute_unit_quality(tokens: Tokens, seconds: float) -> dict[str, float]:
    """Purity, mutual information and bitrate. Tokens in pauses count only towards the bitrate.

    With few tokens per unit, the first three are high by chance. Each therefore has a baseline with the suffix
    `_shuffled`, computed on a random permutation of the units.

    Returns:
        one_label_per_unit: the fraction of tokens that have their unit's most frequent label.
        one_unit_per_label: the fraction of tokens that have their label's most frequent unit.
        normalized_mutual_information: I(unit; label) / H(label).
        bits_per_second: tokens per second times the entropy of the units.
    """
    units, labels = _select_labelled(tokens)
    # Sorting makes the baseline independent of the batch order.
    shuffled = _compute_agreement(np.random.default_rng(0).permutation(np.sort(units)), np.sort(labels))
    scores: dict[str, float] = {}
    for name, value in _compute_agreement(units, labels).items():
        scores |= {name: value, f"{name}_shuffled": shuffled[name]}
    return scores | {"bits_per_second": len(tokens.unit) * _compute_entropy(tokens.unit) / seconds if seconds else 0.0}


def compute_adjusted_mutual_information(tokens: Tokens) -> float:
    """0 for random units, and 1 for units that equal the labels (Vinh, Epps and Bailey 2010)."""
    from scipy.stats import hypergeom

    units, labels = _select_labelled(tokens)
    total, expected = len(units), 0.0
    unit_sizes, unit_weights = np.unique(_count_values(units), return_counts=True)
    for size, weight in zip(*np.unique(_count_values(labels), return_counts=True), strict=True):
        # A contingency cell's count is hypergeometric, with negligible mass beyond `radius` from its mean.
        mean = unit_sizes * size / total
        radius = int(8 * np.sqrt(mean.max()) + 12)
        count = np.maximum(mean.astype(int) - radius, 1)[:, None] + np.arange(2 * radius)
        probability = np.exp(hypergeom.logpmf(count, total, size, unit_sizes[:, None]))
        expected += weight * unit_weights @ (probability * count / total * np.log2(count / mean[:, None])).sum(1)
    normalizer = (_compute_entropy(units) + _compute_entropy(labels)) / 2 - expected
    return float((_compute_mutual_information(units, labels) - expected) / normalizer) if normalizer > 1e-9 else 0.0


def compute_pair_f1(tokens: Tokens) -> float:
    """The F1 of "same unit" as a prediction of "same label", over pairs of matched tokens from different speakers.

    NaN if no such pair shares a unit or a label.
    """
    mask = tokens.matched & (tokens.speaker != _UNKNOWN_SPEAKER)
    unit, label, speaker = (field[mask] for field in (tokens.unit, tokens.label, tokens.speaker))

    def count_pairs(*columns: np.ndarray) -> int:
        return int((_count_values(*columns) ** 2).sum() - (_count_values(*columns, speaker) ** 2).sum())

    total = count_pairs(unit) + count_pairs(label)
    return 2 * count_pairs(unit, label) / total if total else float("nan")


def compute_nearest_neighbour_accuracy(tokens: Tokens, embeddings: np.ndarray) -> float:
    """The fraction of matched tokens whose nearest neighbour from another speaker has the same label.

    Similarity is the cosine of centred embeddings. The queries are at most 20,000 evenly spaced tokens whose label
    occurs with at least two speakers. NaN if there are none.
    """
    mask = tokens.matched & (tokens.speaker != _UNKNOWN_SPEAKER)
    label, speaker = tokens.label[mask], tokens.speaker[mask]
    label_per_speaker = np.unique(np.column_stack([label, speaker]), axis=0)[:, 0]
    distinct_labels, speaker_counts = np.unique(label_per_speaker, return_counts=True)
    queries = np.flatnonzero(np.isin(label, distinct_labels[speaker_counts > 1]))
    if not len(queries):
        return float("nan")
    queries = queries[:: -(-len(queries) // _MAX_QUERIES)]
    vectors = embeddings[mask].astype(np.float32)
    vectors -= vectors.mean(0)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    hits = 0
    for block in np.array_split(queries, -(-len(queries) * len(vectors) // _MAX_BLOCK_ELEMENTS)):
        cosine = np.where(speaker[block, None] == speaker, np.float32(-2), vectors[block] @ vectors.T)
        hits += int((label[cosine.argmax(1)] == label[block]).sum())
    return hits / len(queries)


def _find_speakers(times: np.ndarray, reference: Reference) -> np.ndarray:
    speakers = np.full(len(times), _hash_text(reference.speaker) if reference.speaker else _UNKNOWN_SPEAKER, np.int64)
    for name, intervals in () if reference.speaker else reference.turns:
        if name:
            speakers[contains_times(intervals, times)] = _hash_text(name)
    return speakers


def _select_labelled(tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    mask = tokens.label != _UNLABELLED
    return tokens.unit[mask], tokens.label[mask]


def _compute_agreement(units: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    pairs, counts = np.unique(np.column_stack([units, labels]), axis=0, return_counts=True)

    def compute_purity(column: int) -> float:
        max_counts = np.zeros(len(pairs), int)
        np.maximum.at(max_counts, np.unique(pairs[:, column], return_inverse=True)[1], counts)
        return float(max_counts.sum() / max(len(units), 1))

    entropy = _compute_entropy(labels)
    return {
        "one_label_per_unit": compute_purity(0),
        "one_unit_per_label": compute_purity(1),
        "normalized_mutual_information": _compute_mutual_information(units, labels) / entropy if entropy else 0.0,
    }


def _hash_text(text: str) -> int:
    """A hash that is stable across processes, so that DDP ranks need no shared vocabulary."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


def _count_values(*columns: np.ndarray) -> np.ndarray:
    return np.unique(np.column_stack(columns), axis=0, return_counts=True)[1]


def _compute_entropy(*columns: np.ndarray) -> float:
    probabilities = _count_values(*columns) / max(len(columns[0]), 1)
    return float(-(probabilities * np.log2(probabilities)).sum())


def _compute_mutual_information(units: np.ndarray, labels: np.ndarray) -> float:
    return _compute_entropy(units) + _compute_entropy(labels) - _compute_entropy(units, labels)
