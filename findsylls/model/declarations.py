"""The optional attributes by which a stage declares how it may be chunked and streamed.

| Attribute | Meaning | Default |
|---|---|---|
| `chunk_alignment` | A chunk must start at a multiple of this many samples at 16 kHz. | 1280 |
| `receptive_field_seconds` | The input before and after a frame that can change it. | within the model's `context` |
| `window_samples` | It encodes independent windows of this size, one every `chunk_alignment` samples. | no windows |
| `needs_whole_recording` | Its output depends on statistics of the whole item, such as the maximum. | false |
| `covers_pauses` | A segmenter gives pauses their own segments, as `collapse_silence` requires. | false |
| `streamable` | A class attribute. The stage can run in `inference.incremental`, which states the contract. | false |
"""

import math
from typing import Any, NamedTuple

from torch import nn

from findsylls import SAMPLE_RATE

_DEFAULT_ALIGNMENT = 1280  # a multiple of the usual hops
_NUCLEUS_TO_EDGE_SECONDS = 0.5


class Declarations(NamedTuple):
    """The combined declarations of a model's stages."""

    alignment: int
    history: float  # seconds before a nucleus that can change its syllable, not counting windows
    lookahead: float  # likewise, after it
    windows: list[tuple[int, int]]  # the size and the stride, in samples, of each windowed stage
    needs_whole_recording: bool

    @property
    def window_delay(self) -> float:
        """The most seconds from a frame to the end of its window. Windows meet in the middle of their overlap."""
        return max(((size + stride) / 2 / SAMPLE_RATE for size, stride in self.windows), default=0.0)


def collect_declarations(model: nn.Module, context: float) -> Declarations:
    """Combine the declarations of all submodules. The lookahead is at least `context`, and the history twice that."""
    stages: list[Any] = list(model.modules())
    aligned = [stage for stage in stages if hasattr(stage, "chunk_alignment")]
    fields = [getattr(stage, "receptive_field_seconds", (0.0, 0.0)) for stage in stages]
    history, lookahead = (
        sum(seconds) + _NUCLEUS_TO_EDGE_SECONDS * any(seconds) for seconds in zip(*fields, strict=True)
    )
    return Declarations(
        math.lcm(_DEFAULT_ALIGNMENT, *(stage.chunk_alignment for stage in aligned)),
        max(history, 2 * context),
        max(lookahead, context),
        [(stage.window_samples, stage.chunk_alignment) for stage in aligned if hasattr(stage, "window_samples")],
        any(getattr(stage, "needs_whole_recording", False) for stage in stages),
    )


def is_streamable(stage: nn.Module) -> bool:
    """A subclass that overrides `forward` does not inherit `streamable`, since streaming would bypass the override."""
    owner = next(cls for cls in type(stage).__mro__ if vars(cls).keys() & {"forward", "streamable"})
    return vars(owner).get("streamable", False)
