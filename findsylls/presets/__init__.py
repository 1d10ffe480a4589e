"""Named methods. A preset is a function that returns a `Syllabifier`; `build_preset` replaces its stages by name."""

from findsylls.presets.catalog import PRESETS
from findsylls.presets.recombine import build_preset

__all__ = ["PRESETS", "build_preset"]
