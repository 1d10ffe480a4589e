"""A coordinate search for a `TagDecoder`'s settings on the validation split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from findsylls import Syllabifier
from findsylls.evaluation.matching import ScoringOptions, compute_scores, count_matches
from findsylls.tagger import TagDecoder
from recipes.common.corpus import Corpus


@torch.no_grad()
def search_decoder(
    model: Syllabifier, corpus: Corpus, initial: Mapping[str, Any], candidates: Mapping[str, Sequence[Any]]
) -> TagDecoder:
    """Maximize the mean of nucleus, boundary and span F1, one setting at a time, in one pass over `candidates`.

    The counts are pooled over the split, so its speaking styles and non-speech sounds take part.
    """
    segments = corpus.audio.segments[corpus.splits["validation"]]
    references = dict(zip(segments[:, 0].tolist(), corpus.references, strict=True))
    batches = [
        (model.cue(model.frontend(batch.waveform, batch.lengths)), batch.first_rows.tolist())
        for batch in corpus.audio.iterate_segments(segments, batch_seconds=120)
    ]

    def score_settings(settings: Mapping[str, Any]) -> float:
        decoder, counts = TagDecoder(**settings), []
        for tracks, first_rows in batches:
            syllables = decoder(tracks)
            times = torch.stack([syllables.start, syllables.nucleus, syllables.end], 2).numpy(force=True)
            for row, count, first_row in zip(times, syllables.counts.tolist(), first_rows, strict=True):
                counts.append(count_matches(row[:count], references[first_row], ScoringOptions()))
        f1 = compute_scores(np.sum(counts, 0))["f1"]
        print(f"F1 {' / '.join(f'{100 * value:.2f}' for value in f1)} with {dict(settings)}", flush=True)
        return float(f1.mean())

    best, best_score = dict(initial), score_settings(initial)
    for name, values in candidates.items():
        for value in values:
            if value != best[name] and (score := score_settings(best | {name: value})) > best_score:
                best, best_score = best | {name: value}, score
    return TagDecoder(**best)
