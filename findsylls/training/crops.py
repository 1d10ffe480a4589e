"""Training batches: augmented crops of a `ConcatenatedAudio` as power spectra, with aligned targets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from findsylls import padded
from findsylls.features import MelPower
from findsylls.training import augment
from findsylls.training.augment import BatchRandom
from findsylls.training.corpus import ROW_HOP, SPEECH_RMS, ConcatenatedAudio
from findsylls.training.targets import BOUNDARY, NUCLEUS, SPEECH, VOWEL

SPECTRUM_HOP = 160
_SPEAKER_MEMORY = 750  # spectra after the speaker's last speech in which a model should still ignore an interferer


class Crops(NamedTuple):
    inputs: Tensor  # (batch, spectrum, bin) power spectra at 100 Hz, or a frozen frontend's frames at 50 Hz
    lengths: Tensor  # (batch,), in spectra; always even
    tracks: Tensor  # (batch, spectrum, track); NaN where unknown
    rows: Tensor  # (batch, spectrum): the corresponding rows of the corpus, or -1 where it is muted


class CropSampler:
    """Draws crops at a random speed and tempo, on the device of `corpus`.

    Args:
        segments: the consecutive rows of `corpus.segments` to draw from; by default all.
        sounds: music and noise to mix in. With them, interfering voices from `corpus` are mixed in too.
        clean_probability: the share of crops that only change slightly in speed and formants.
        lookahead: the spectra before the speaker's first speech in which a model should ignore an interferer.
    """

    def __init__(
        self,
        corpus: ConcatenatedAudio,
        segments: Tensor | None = None,
        sounds: ConcatenatedAudio | None = None,
        clean_probability: float = 0.0,
        lookahead: int = 100,
    ) -> None:
        self.corpus, self.segments = corpus, corpus.segments if segments is None else segments
        self.sounds, self.clean_probability, self.lookahead = sounds, clean_probability, lookahead
        self._sample_range = ROW_HOP * int(self.segments[0, 0]), ROW_HOP * int(self.segments[-1].sum())
        self._mel = MelPower(1).to(corpus.audio.device)

    @torch.no_grad()
    def sample(self, count: int, size: int, isolated: bool = False) -> Crops:
        """`count` crops of `size` spectra.

        An `isolated` crop holds one whole segment and then padding, like a short file. Others start anywhere, and run
        on into the next segments.
        """
        first, audible = self._sample_segments(count, size) if isolated else (self._sample_starts(count), None)
        random, clean_count = BatchRandom(first), round(self.clean_probability * count)
        is_clean = torch.arange(count, device=first.device)[:, None] < clean_count
        speed = torch.where(random.bernoulli(0.85), random.log_uniform(0.76, 1.42), 1.0)
        speed = speed ** torch.where(is_clean, 0.4, 1.0)

        def to_offsets(spectra: Tensor) -> Tensor:
            return (spectra * SPECTRUM_HOP + self._mel.size / 2) * speed

        # Half as much again is read, so that the tempo can rise.
        source_spectra = torch.arange(size * 3 // 2, device=first.device)
        sample_count = next_fast_len(len(source_spectra) * SPECTRUM_HOP + self._mel.size, real=True)
        sample_offsets = speed * torch.arange(sample_count, device=first.device)
        audio = self.corpus.read_audio(first, sample_offsets)
        source_tracks = self.corpus.read_tracks(first, to_offsets(source_spectra)).nan_to_num()
        if audible is not None:
            audio *= (sample_offsets >= audible[:, :1]) & (sample_offsets < audible[:, 1:])
            source_tracks *= (to_offsets(source_spectra) < audible[:, 1:])[..., None]

        positions, tempo = augment.sample_time_warp(source_tracks[..., VOWEL], size)
        positions, tempo = torch.where(is_clean, source_spectra[:size], positions), torch.where(is_clean, 1.0, tempo)
        is_muted, has_interferer = torch.zeros_like(source_tracks[..., SPEECH]).bool(), torch.zeros_like(is_clean)
        if clean_count < count:
            is_muted[clean_count:], has_interferer[clean_count:] = self._mix_scene(
                audio[clean_count:], source_tracks[clean_count:, :, SPEECH]
            )
        batch_index = torch.arange(count, device=first.device)[:, None]
        windows = audio.unfold(1, self._mel.size, 1)[batch_index, (positions * SPECTRUM_HOP).round().long()]
        spectra = augment.warp_frequencies(self._mel.compute_spectra(windows))
        if clean_count < count:
            spectra[clean_count:] = augment.apply_random_eq(spectra[clean_count:])

        offsets, is_muted = to_offsets(positions), padded.gather(is_muted, positions.round().long())
        lengths = torch.full_like(first[:, 0], size)
        if audible is not None:
            lengths = (offsets < audible[:, 1:]).sum(1).clamp(min=2) // 2 * 2
        tracks = torch.where(is_muted[..., None], 0.0, self.corpus.read_tracks(first, offsets))
        _restore_peak_widths(tracks, speed * tempo)
        # Without the speaker nearby, nothing distinguishes an interferer from the speaker.
        speech = padded.fill_padding(tracks[..., SPEECH].nan_to_num(), lengths)
        is_ambiguous = has_interferer & (padded.running_max(speech, _SPEAKER_MEMORY, self.lookahead) < 0.5)
        is_known = padded.make_mask(speech, lengths) & ~is_ambiguous
        rows = torch.where(is_known & ~is_muted, self.corpus.find_rows(first, offsets), -1)
        return Crops(spectra, lengths, torch.where(is_known[..., None], tracks, torch.nan), rows)

    def _sample_starts(self, count: int) -> Tensor:
        return torch.randint(*self._sample_range, [count, 1], device=self.segments.device)

    def _sample_segments(self, count: int, size: int) -> tuple[Tensor, Tensor]:
        """The first sample of each crop, and the (batch, 2) offsets at which its segment starts and ends."""
        # Segments that fill less than two fifths of the crop, or do not fit, are used only if there are no others.
        fill = self.segments[:, 1] * ROW_HOP / (size * SPECTRUM_HOP)
        weights = ((fill > 0.4) & (fill <= 1)) + 1e-9
        start, length = (ROW_HOP * self.segments[torch.multinomial(weights, count, replacement=True)]).split(1, 1)
        # Some frontends centre their first window on sample 0, and others start it there.
        lead = torch.randint_like(start, self._mel.size // 2)
        return start - lead, torch.cat([lead, lead + length], 1)

    def _mix_scene(self, audio: Tensor, speech: Tensor) -> tuple[Tensor, Tensor]:
        """Augment `audio` in place. Returns a (batch, spectrum) mask of muted speech, and the rows with interferers.

        A quiet voice counts if it takes a turn, and not if it continues behind a louder one. No crop has both.
        """
        random = BatchRandom(audio)
        has_interferer = torch.zeros(len(audio), 1, dtype=torch.bool, device=audio.device)
        interferer_rows = random.select_rows(0.0 if self.sounds is None else 0.3)
        has_interferer[interferer_rows] = True

        turn = augment.sample_turn(speech)
        is_long = speech.size(1) > _SPEAKER_MEMORY
        has_pause = random.uniform(0, 1) < torch.where(has_interferer, 0.75 if is_long else 0.2, 0.04)
        is_muted = (turn & has_pause) | (~has_interferer & random.bernoulli(0.03))
        is_quiet = (turn ^ random.bernoulli(0.3)) & ~has_interferer & random.bernoulli(0.3)
        audio *= self._upsample_gain((~is_muted).float(), audio.size(1))
        if len(interferer_rows):
            audio[interferer_rows] += self._sample_interferers(len(interferer_rows), audio.size(1))
        if self.sounds is not None and len(rows := random.select_rows(0.3)):
            starts = torch.randint(len(self.sounds.audio), [len(rows), 1], device=audio.device)
            sounds = _read_at_random_speed(self.sounds, starts, audio.size(1))
            audio[rows] += sounds * BatchRandom(sounds).gain(-32, -4)
        augment.augment_waveform(audio)
        # Noise follows a quiet turn's gain, so that it never buries the turn. A faint floor remains in half the rows.
        audio *= self._upsample_gain(torch.where(is_quiet, random.gain(-38, -8), 1.0), audio.size(1))
        audio += torch.randn_like(audio) * (SPEECH_RMS * random.bernoulli(0.5) * random.gain(-80, -55))
        return is_muted, has_interferer

    def _upsample_gain(self, gain: Tensor, sample_count: int) -> Tensor:
        """From one value at the centre of each spectrum's window to one for each sample."""
        gain = F.interpolate(gain[:, None], scale_factor=SPECTRUM_HOP, mode="linear")
        delay = (self._mel.size - SPECTRUM_HOP) // 2
        return F.pad(gain, [delay, sample_count - gain.size(2) - delay], "replicate")[:, 0]

    def _sample_interferers(self, count: int, sample_count: int) -> Tensor:
        """A single voice, like a radio, or babble of four."""
        voices = _read_at_random_speed(self.corpus, self._sample_starts(count), sample_count)
        random = BatchRandom(voices)
        is_babble = random.bernoulli(0.3)
        babble = sum(voices.roll([shift, shift * sample_count // 4], [0, 1]) for shift in range(4)) / 2
        return torch.where(is_babble, babble * random.gain(-38, -12), voices * random.gain(-36, -19))


def _read_at_random_speed(corpus: ConcatenatedAudio, first: Tensor, sample_count: int) -> Tensor:
    speed = BatchRandom(first).log_uniform(0.75, 1.35)
    return corpus.read_audio(first, speed * torch.arange(sample_count, device=first.device))


def _restore_peak_widths(tracks: Tensor, rate: Tensor) -> None:
    """A `rate` above 1 narrows the Gaussian peaks of `tracks`; raising a Gaussian to a power widens it again."""
    for track in (NUCLEUS, BOUNDARY):
        peaks = tracks[..., track]
        height = padded.running_max(peaks.nan_to_num(), 6, 6).clamp(min=1e-6)
        tracks[..., track] = height * (peaks / height) ** rate.clamp(min=1) ** -2
    tracks[..., BOUNDARY] *= rate > 0.2  # a sustained vowel would stretch a boundary's tail across itself
