"""The stage that gives each syllable an IPA transcription."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from findsylls import ipa, padded
from findsylls.tensors import dsp
from findsylls.tensors.batch import Frames, Syllables, get_values, seconds_to_frame_index


class CTCTranscriber(nn.Module):
    """`(Frames, Syllables) -> (batch, syllable, max_letters)` Unicode code points, padded with zeros.

    A linear layer classifies each frame as a letter or as the CTC blank. Greedy decoding gives each letter to the
    syllable that contains its most probable frame. A syllable that receives no vowel gets its most probable one.

    Args:
        channels: the number of input channels.
        vowels, consonants: the output letters. Class 0 is the blank, and these follow in order.
        max_letters: longer transcriptions are truncated.
        margin: seconds by which a syllable extends into an adjacent pause, where a stop's release often lies.
    """

    streamable = True
    code_points: Tensor

    def __init__(
        self,
        channels: int,
        vowels: str = ipa.VOWELS,
        consonants: str = ipa.CONSONANTS,
        max_letters: int = 10,
        margin: float = 0.04,
    ) -> None:
        super().__init__()
        self.channels, self.vowels, self.consonants = channels, vowels, consonants
        self.max_letters, self.margin, self.vowel_count = max_letters, margin, len(vowels)
        self.register_buffer("code_points", torch.tensor([0, *map(ord, vowels + consonants)]), persistent=False)
        self.linear = nn.Linear(channels, len(self.code_points))

    def forward(self, frames: Frames, syllables: Syllables) -> Tensor:
        scores = self.compute_logits(get_values(frames).detach()).log_softmax(2)
        group_count = syllables.start.size(1) + 1  # one more than the syllables, so that it is never 0
        group_ids = self._assign_frames(frames, syllables, scores.size(1))
        letter = self._add_missing_vowels(_decode_greedily(scores, frames.lengths), scores, group_ids, group_count)
        grouped = self._group_letters(letter, group_ids, group_count)
        return self.code_points[grouped[:, :-1]]

    def compute_logits(self, values: Tensor) -> Tensor:
        return dsp.matmul(values, self.linear.weight.t()) + self.linear.bias

    def _assign_frames(self, frames: Frames, syllables: Syllables, frame_count: int) -> Tensor:
        """(batch, frame): the index of the syllable that contains each frame, or the number of groups."""
        start, end = F.pad(syllables.start, [0, 1]), F.pad(syllables.end, [0, 1])
        start = (start - self.margin).maximum(padded.shift(end, 1, -1.0))
        lengths, mask = frames.lengths[:, None], padded.make_mask(start, syllables.counts)
        half_frame = 0.5 / frames.rate  # rounds to the first frame whose center is at or after the time
        first = torch.where(mask, seconds_to_frame_index(start + half_frame, frames).clamp(min=0), frame_count)
        last = seconds_to_frame_index(end + self.margin + half_frame, frames).minimum(lengths)
        return padded.assign_span_ids(first, last, frame_count)

    def _add_missing_vowels(self, letter: Tensor, scores: Tensor, group_ids: Tensor, group_count: int) -> Tensor:
        is_vowel = (letter > 0) & (letter <= self.vowel_count)
        vowel_score, vowel = scores[..., 1 : 1 + self.vowel_count].max(2)
        # A decoded vowel outranks every other frame, and a blank outranks a consonant, which it would replace.
        priority = vowel_score + 2000 * is_vowel + 1000 * (letter == 0)
        best_frame = padded.gather(padded.group_argmax(priority, group_ids, group_count), group_ids)
        return torch.where(best_frame == padded.make_positions(letter), vowel + 1, letter)

    def _group_letters(self, letter: Tensor, group_ids: Tensor, group_count: int) -> Tensor:
        """(batch, group, max_letters) classes, without a letter that repeats its predecessor in the syllable."""
        index, counts = padded.find_nonzero((letter > 0) & (group_ids < group_count), letter.size(1))
        mask = padded.make_mask(index, counts)
        letter = padded.gather(letter, index)
        group_ids = torch.where(mask, padded.gather(group_ids, index), group_count)
        keep = mask & ((letter != padded.shift(letter, 1, 0.0)) | (group_ids != padded.shift(group_ids, 1, -1.0)))
        rank = keep.cumsum(1).float()
        slot = (rank - padded.gather(padded.group_reduce(rank, group_ids, group_count, "amin"), group_ids)).long()
        size = group_count * self.max_letters
        target = torch.where(keep & (slot < self.max_letters), group_ids * self.max_letters + slot, size)
        grouped = letter.new_zeros(letter.size(0), size + self.max_letters).scatter(1, target, letter)
        return grouped.view(letter.size(0), -1, self.max_letters)[:, :-1]


def _decode_greedily(scores: Tensor, lengths: Tensor) -> Tensor:
    """(batch, frame): the class of each run of equal classes at its most probable frame, and 0 elsewhere."""
    score, best = scores.max(2)
    best = best * padded.make_mask(best, lengths)
    run = (best != padded.shift(best, 1, -1.0)).cumsum(1) - 1
    peak = padded.gather(padded.group_argmax(score, run, best.size(1)), run)
    return best * (peak == padded.make_positions(best))
