"""The format-independent representation of annotation tiers."""

from typing import NamedTuple


class Interval(NamedTuple):
    start: float
    end: float
    label: str


class Tier(NamedTuple):
    name: str
    is_point: bool
    start: float
    end: float
    intervals: list[Interval]  # a point has start == end
    unedited: bool = False  # whether it is output of `segment` that has not been changed
    edited_until: float | None = None  # if it is changed output: where the last edit ends, or infinity
    is_timed: bool = True  # false for a symbolic subdivision in ELAN, which is read without its intervals
