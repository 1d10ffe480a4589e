"""Targets from a teacher, which labels every segment once, without augmentation."""

import torch
from torch import Tensor

from findsylls import Syllabifier, padded
from findsylls.training.corpus import interpolate_frames
from recipes.common.corpus import Corpus
from recipes.common.transcripts import ALPHABET, ROW_RATE

FEATURE_STEP = 4  # rows between two of the teacher's frames


@torch.no_grad()
def distill(corpus: Corpus, teacher: Syllabifier, track_weight: float, transcribed_splits: list[str]) -> Tensor:
    """Change the targets of `corpus` in place, and return the teacher's frames at every `FEATURE_STEP`th row.

    Args:
        track_weight: the teacher's share of a track that also has a label. The validation split keeps its labels.
        transcribed_splits: those whose syllables and letters the teacher's replace.
    """
    audio, device = corpus.audio, teacher.device
    features = torch.zeros(len(audio.tracks) // FEATURE_STEP + 1, teacher.frontend.channels, device=device).half()
    letter_index = torch.zeros(ord(max(ALPHABET)) + 1, dtype=torch.long, device=device)
    letter_index[list(map(ord, ALPHABET))] = torch.arange(len(ALPHABET), device=device)
    for split, indices in corpus.splits.items():
        segments, spans, letters = audio.segments[indices], [], []
        for batch in audio.iterate_segments(segments, batch_seconds=2000 if device.type == "cuda" else 60):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                frames = teacher.frontend(batch.waveform, batch.lengths)
            tracks = teacher.cue(frames)
            audio.blend_tracks(batch, tracks, 0.0 if split == "validation" else track_weight)
            rows, times, mask = batch.locate_rows(FEATURE_STEP)
            features[rows[mask] // FEATURE_STEP] = interpolate_frames(frames, times)[mask].half()
            if split in transcribed_splits:
                syllables = teacher.segmenter(tracks)
                mask = padded.make_mask(syllables.start, syllables.counts)
                edges = torch.stack([syllables.start, syllables.end], 2) * ROW_RATE
                spans.append((batch.first_rows[:, None, None] + edges.round().long())[mask])
                letters.append(letter_index[teacher.transcriber(frames, syllables)[mask]])
        if spans:
            first_row, last_row = int(segments[0, 0]), int(segments[-1].sum())
            corpus.transcripts.replace_rows(first_row, last_row, torch.cat(spans), torch.cat(letters))
    return features
