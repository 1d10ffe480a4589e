"""Which row of a store belongs to which input. Each rule pairs what the rules before it left over."""

import math
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

from findsylls.store.identity import Identity

_CANDIDATE_RADIUS = 4  # an input is compared with this many rows on each side in sort order, which keeps time linear

_Predicate = Callable[[Identity, Identity], bool]  # of an input and a row


def match_rows(
    inputs: Sequence[Identity], rows: Sequence[Identity], has_equal_output: _Predicate, prune: bool
) -> dict[int, int]:
    """Map the index of each input that has a row to the index of that row. No row is used twice.

    Args:
        has_equal_output: whether the model's output for an input is that of a row without a digest.
        prune: rows without an input will be removed, so any row with an input's id may be its own.
    """
    matcher, exists = _Matcher(inputs, rows), cache(os.path.exists)

    def is_moved(new: Identity, old: Identity) -> bool:
        """Equal content under another name, beside its original, is a second item, unless a manifest exchanged them."""
        is_relisted = bool(new.origin) and new.origin == old.origin
        return _has_no_id_conflict(new, old) and (is_relisted or new.file_name == old.file_name or not exists(old.file))

    # Unchanged audio, and then any audio, at its old location. A row without a digest is verified by its output.
    matcher.pair(lambda x: x.content and (x.content, x.file, x.corpus_id, x.position, x.origin, x.columns_digest))
    matcher.pair(lambda x: x.content and (x.content, x.file, x.corpus_id, x.position, x.origin))
    matcher.pair(lambda x: x.content and (x.content, x.file, x.corpus_id, x.position))
    matcher.pair(lambda x: (x.file, x.segment_id, x.stamp), has_equal_output, legacy=True)
    matcher.pair(lambda x: x.offset is None and (x.legacy_id or x.id, x.stamp), has_equal_output, legacy=True)
    matcher.pair(_get_legacy_name, has_equal_output, legacy=True)
    matcher.pair(lambda x: (location := _get_location(x)) and (location, x.origin, x.columns_digest))
    matcher.pair(lambda x: (location := _get_location(x)) and (location, x.origin))
    matcher.pair(_get_location)
    # The same id with the same audio, anywhere.
    matcher.pair(lambda x: x.content and x.corpus_id is not None and (x.content, x.corpus_id, x.columns_digest))
    matcher.pair(lambda x: x.content and x.corpus_id is not None and (x.content, x.corpus_id))
    _pair_corrected(matcher)
    matcher.pair(lambda x: x.offset is not None and (x.file, x.segment_id), legacy=True)
    # Moved or copied, and without an id on one side.
    matcher.pair(lambda x: x.content and (x.content, x.columns_digest), is_moved)
    matcher.pair(lambda x: x.content, is_moved)
    _pair_by_position(matcher)
    # Both moved and changed.
    matcher.relocate_rows(exists)
    matcher.pair(_get_location)
    _pair_corrected(matcher)
    _pair_by_position(matcher)
    matcher.pair_by_columns()
    if prune:
        matcher.pair(lambda x: x.corpus_id or x.position)
    return matcher.pairs


def get_names(identity: Identity) -> set[str]:
    """An input can only match a row with other content if they share one of these names, or `get_columns_key`."""
    is_member = identity.file == identity.origin and bool(identity.digest)
    names = identity.corpus_id, identity.position, identity.id, None if is_member else identity.file_name
    return {name for name in names if name is not None}


def get_columns_key(identity: Identity) -> Hashable:
    """False unless the item is a manifest row with kept columns and no id."""
    is_listed = identity.origin not in ("", identity.file) and identity.corpus_id is None
    return is_listed and identity.columns_digest and (identity.origin, identity.columns_digest, identity.span)


def _pair_corrected(matcher: "_Matcher") -> None:
    """A manifest or archive has other audio or times under an id, or an id was added."""
    matcher.pair(lambda x: x.origin and x.corpus_id is not None and (x.origin, x.corpus_id, x.file))
    matcher.pair(lambda x: x.origin and x.corpus_id is not None and (x.origin, x.corpus_id))
    matcher.pair(lambda x: _get_location(x) and (x.file, x.span), _has_no_id_conflict)


def _pair_by_position(matcher: "_Matcher") -> None:
    """Without ids, an item is at the same index of its archive, or at about the same time of its file."""
    matcher.pair(lambda x: x.origin and x.position and (x.origin, x.position))
    matcher.pair(lambda x: x.origin not in ("", x.file) and (x.origin, x.file, x.span[2]), _is_same_segment)


def _get_location(identity: Identity) -> Hashable:
    has_location = identity.position is None and not identity.is_in_memory
    return has_location and (identity.file, identity.corpus_id, identity.span)


def _get_legacy_name(identity: Identity) -> Hashable:
    """Format 2 had other suffixes for repeated ids."""
    file_name, segment_id = (name.partition("#")[0] for name in (identity.file_name, identity.segment_id or ""))
    return file_name, segment_id, identity.span, identity.stamp.split(":")[1]


def _has_no_id_conflict(new: Identity, old: Identity) -> bool:
    return new.corpus_id is None or old.corpus_id is None


def _is_same_segment(new: Identity, old: Identity) -> bool:
    """The two overlap by more than half of the shorter one."""
    starts, ends = (new.span[0], old.span[0]), (new.span[1] or math.inf, old.span[1] or math.inf)
    shorter = min(ends[0] - starts[0], ends[1] - starts[1])
    return _has_no_id_conflict(new, old) and (shorter == math.inf or min(ends) - max(starts) > shorter / 2)


def _get_container(identity: Identity) -> str:
    """The manifest, archive or directory of an item."""
    return identity.origin or ("" if identity.is_in_memory else identity.file.rpartition(os.sep)[0])


def _get_sort_key(identity: Identity) -> tuple[float, str]:
    """Neighbours in this order start at about the same time, and their paths have the longest common suffix."""
    return identity.span[0], identity.file[::-1]


class _Matcher:
    def __init__(self, inputs: Sequence[Identity], rows: Sequence[Identity]) -> None:
        self._all_inputs, self._all_rows = inputs, rows
        self._inputs, self._rows = dict(enumerate(inputs)), dict(enumerate(rows))  # the unpaired ones
        self.pairs: dict[int, int] = {}

    def pair(self, get_key: Callable[[Identity], Any], accept: _Predicate | None = None, legacy: bool = False) -> None:
        """Pair inputs and rows whose keys are equal and true. With `legacy`, only rows without a digest are used."""
        buckets = defaultdict(list)
        for index, row in self._rows.items() if self._inputs else ():
            if not (legacy and row.digest) and (key := get_key(row)):
                buckets[key].append((_get_sort_key(row), index))
        for bucket in buckets.values():
            bucket.sort()
        for index, new in list(self._inputs.items()) if buckets else ():
            if candidates := buckets.get(get_key(new)):
                self._pair_nearest(index, new, candidates, accept)

    def pair_by_columns(self) -> None:
        """A corrected path in a manifest without ids: unique columns act as an id, if half of its rows are paired."""
        if not (self._inputs and self._rows):
            return
        row_counts, input_counts = (Counter(map(get_columns_key, x)) for x in (self._all_rows, self._all_inputs))
        sizes, unpaired = (Counter(row.origin for row in rows) for rows in (self._all_rows, self._rows.values()))

        def is_corrected(new: Identity, old: Identity) -> bool:
            key = get_columns_key(new)
            return row_counts[key] == input_counts[key] == 1 and 2 * unpaired[old.origin] <= sizes[old.origin]

        self.pair(get_columns_key, is_corrected)

    def relocate_rows(self, exists: Callable[[str], bool]) -> None:
        """If most rows of a container were found in one other container, its unpaired rows have moved there too.

        Two speakers' directories may share most files. So other audio replaces a row only after a real move, which
        removes the original and keeps the modification times.
        """
        if not (self._inputs and self._rows):
            return
        sizes = Counter(map(_get_container, self._all_rows))
        pairs = [(self._all_rows[row], self._all_inputs[index]) for index, row in self.pairs.items()]

        def find_targets(accept: _Predicate) -> dict[str, str]:
            moves = Counter((_get_container(old), _get_container(new)) for old, new in pairs if accept(new, old))
            return {old: new for (old, new), count in moves.items() if old and new and 2 * count > sizes[old]}

        targets = find_targets(lambda new, old: bool(old.origin) == bool(new.origin))
        renames = find_targets(lambda new, old: old.stamp == new.stamp)
        sources = {key for new in self._all_inputs for key in (new.digest, _get_legacy_name(new))}
        for index, row in self._rows.items():
            old = _get_container(row)
            has_same_audio = (row.digest or _get_legacy_name(row)) in sources
            is_renamed = old in renames and not (exists(old) and exists(row.file))
            if old in targets and (has_same_audio or is_renamed):
                file = os.path.normpath(f"{targets[old]}{os.sep}{os.path.relpath(row.file, old)}")
                self._rows[index] = row._replace(file=file, origin=row.origin and targets[old])

    def _pair_nearest(self, index: int, new: Identity, candidates: list, accept: _Predicate | None) -> None:
        start, reversed_path = sort_key = _get_sort_key(new)

        def get_distance(position: int) -> tuple[float, int]:
            row_start, row_path = candidates[position][0]
            return abs(row_start - start), -len(os.path.commonprefix([row_path, reversed_path]))

        center = bisect_left(candidates, (sort_key,))
        window = range(len(candidates))[max(center - _CANDIDATE_RADIUS, 0) : center + _CANDIDATE_RADIUS]
        for position in sorted(window, key=get_distance) if len(window) > 1 else window:
            if accept is None or accept(new, self._rows[candidates[position][1]]):
                self.pairs[index] = candidates.pop(position)[1]
                del self._inputs[index], self._rows[self.pairs[index]]
                return
