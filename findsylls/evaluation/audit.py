"""The times and phone contexts of detection errors."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from findsylls.evaluation.matching import ScoringOptions, align_level
from findsylls.evaluation.references import Reference

# The key of each kind in reports, and its label in error tiers.
ERROR_LABELS = {
    "missed_nuclei": "missed nucleus",
    "inserted_nuclei": "inserted nucleus",
    "missed_boundaries": "missed boundary",
    "inserted_boundaries": "inserted boundary",
}
_MAX_CONTEXTS = 8


class DetectionError(NamedTuple):
    time: float
    kind: str
    context: str  # the phone at a nucleus, or the sonority classes around a boundary; empty without phones


def find_errors(times: np.ndarray, reference: Reference, scoring_options: ScoringOptions) -> list[DetectionError]:
    return sorted(event for event, is_hit in _iter_events(times, reference, scoring_options) if not is_hit)


def count_error_contexts(
    times: Sequence[np.ndarray], references: Sequence[Reference], scoring_options: ScoringOptions
) -> dict[str, list[dict[str, Any]]]:
    """The most frequent contexts of each kind of error. `of` is the number of occurrences of the context."""
    errors: dict[str, Counter[str]] = {kind: Counter() for kind in ERROR_LABELS}
    totals: Counter[tuple[str, str]] = Counter()
    for file_times, reference in zip(times, references, strict=True):
        for (_, kind, context), is_hit in (
            _iter_events(file_times, reference, scoring_options) if reference.phones else ()
        ):
            totals[kind, context] += 1
            if not is_hit:
                errors[kind][context] += 1
    return {
        kind: [
            {"context": context, "errors": count, "of": totals[kind, context]}
            for context, count in counter.most_common(_MAX_CONTEXTS)
        ]
        for kind, counter in errors.items()
    }


def _iter_events(
    times: np.ndarray, reference: Reference, scoring_options: ScoringOptions
) -> Iterator[tuple[DetectionError, bool]]:
    """Every expected and predicted nucleus and boundary as a potential error, and whether it is a hit instead."""
    phones, starts = reference.phones, [phone.start for phone in reference.phones]

    def find_phone(time: float) -> int | None:
        index = bisect_right(starts, time) - 1
        return index if index >= 0 and time < phones[index].end else None

    def describe_nucleus(time: float) -> str:
        return "(pause)" if (index := find_phone(time)) is None else phones[index].label

    def describe_boundary(time: float) -> str:
        sides = find_phone(time - 0.005), find_phone(time + 0.005)
        left, right = ("pause" if index is None else reference.classes[index].name.lower() for index in sides)
        return f"within {left}" if sides[0] == sides[1] else f"{left} | {right}"

    for level, plural, describe in (
        ("nucleus", "nuclei", describe_nucleus),
        ("boundary", "boundaries", describe_boundary),
    ):
        if alignment := align_level(level, times, reference, scoring_options):
            for kind, spans, hits in (
                (f"missed_{plural}", alignment.expected, alignment.expected_hit),
                (f"inserted_{plural}", alignment.predicted, alignment.predicted_hit),
            ):
                for time, is_hit in zip(spans.mean(1).tolist(), hits.tolist(), strict=True):
                    yield DetectionError(round(time, 4), kind, describe(time) if phones else ""), is_hit
