"""Crosstalk detection in recordings with one microphone for each speaker."""

import logging

import numpy as np

from findsylls.io.decoding import AudioBlock

_FRAME_RATE = 50
_MIN_SEPARATION_DB = 20  # crosstalk at -15 dB in both directions separates the speakers' balances by 30 dB
_MIN_CLUSTER_SEPARATION_DB = 8  # suffices if the balances form two compact clusters
_MARGIN_DB = 3  # a smaller difference between two levels counts as none


class CrosstalkDetector:
    """Accumulates the frame energies of all channels, to find the syllables of the speaker on `channel` (from 1).

    A syllable's balance is its level on this channel minus its level on another. One speaker on two microphones has
    a constant balance. Two speakers give two distant balances, and the lower one is crosstalk.
    """

    def __init__(self, channel: int) -> None:
        self.channel_index = channel - 1
        self._energies: list[np.ndarray] = []
        self._frame_times: list[np.ndarray] = []
        self._seconds = 0.0

    def __call__(self, block: AudioBlock) -> None:
        samples, hop = block.samples, block.rate // _FRAME_RATE
        if samples.shape[1] > 1 and (not self._energies or samples.shape[1] == self._energies[0].shape[1]):
            frames = samples[: len(samples) // hop * hop].reshape(-1, hop, samples.shape[1])
            self._energies.append(np.ascontiguousarray(frames.transpose(0, 2, 1)).var(2))
            self._frame_times.append(self._seconds + (np.arange(len(frames)) + 0.5) * hop / block.rate)
        self._seconds += len(samples) / block.rate

    def get_speaker_mask(self, times: np.ndarray, name: str) -> np.ndarray:
        """Return false for each row of the (syllable, 3) `times` that is crosstalk.

        If the levels have more than one explanation, a warning about the recording `name` says which was chosen.
        """
        mask = np.full(len(times), True)
        if not sum(map(len, self._energies)) or not len(times):
            return mask
        energies = np.concatenate(self._energies)
        nucleus_frames = np.concatenate(self._frame_times).searchsorted(times[:, 1])[:, None] + np.arange(-2, 2)
        levels = 10 * np.log10(energies[nucleus_frames.clip(0, len(energies) - 1)].sum(1) + 1e-14)
        own_levels = levels[:, self.channel_index]
        floor, peak = np.quantile(energies, [0.1, 0.99], axis=0)
        # A channel of constant level, such as timecode or hum, has no speaker.
        balances = [own_levels - levels[:, index] for index in np.flatnonzero(peak > 4 * floor)]
        kept_balances = []
        for balance in balances:
            if (is_crosstalk := _find_crosstalk(balance)).any():
                mask &= ~is_crosstalk
                kept_balances.append(np.median(balance[~is_crosstalk]))

        warning = None
        if len(kept_balances) > 1 and mask.mean() < 0.25 and min(kept_balances) > _MARGIN_DB:
            # Each speaker is louder on their own microphone, but louder here than on the others'.
            mask[:], warning = True, "seems to be a mix of other channels, so all of its speakers are kept"
        elif not mask.any():
            warning = "has only crosstalk, since each syllable is louder on another channel"
        elif not mask.all() and np.median(own_levels[~mask]) > np.median(own_levels[mask]) - _MARGIN_DB:
            warning = (
                f"has {(~mask).sum()} syllables that are left out as crosstalk, although they are as loud as the rest. "
                "If it is a mix, save it as a mono file"
            )
        elif mask.all() and any(_split_clusters(balance) for balance in balances):
            warning = "seems to have two speakers. Both are kept, since neither is clearly louder on another channel"
        if warning:
            logging.getLogger("findsylls").warning("%s: channel %d %s.", name, self.channel_index + 1, warning)
        return mask


def _find_crosstalk(balance: np.ndarray) -> np.ndarray:
    """A mask of the syllables that belong to the speaker of the other channel."""
    # A high quantile instead of the maximum, so that one cough into this microphone is not taken as speech.
    high = np.sort(balance)[::-1][min(max(2, len(balance) // 100), len(balance) - 1)]
    if (clusters := _split_clusters(balance)) and clusters[0] < -_MARGIN_DB:
        low, high = clusters
    elif len(distant := balance[(balance < high - _MIN_SEPARATION_DB) & (balance < -2 * _MARGIN_DB)]):
        low = np.median(distant)
    else:
        return np.full(len(balance), False)
    # Simultaneous speech has an intermediate balance, and is kept.
    return balance <= min(low + max(8, (high - low) / 4), (low + high) / 2)


def _split_clusters(balance: np.ndarray) -> tuple[float, float] | None:
    """The medians of two compact, separate clusters (Otsu's split), or `None` if there is only one cluster."""
    if len(balance) < 6:
        return None
    values, sizes = np.sort(balance), np.arange(1, len(balance))
    between_variance = np.cumsum(values - values.mean())[:-1] ** 2 / (sizes * sizes[::-1])
    parts = np.split(values, [between_variance.argmax() + 1])
    low, high = (float(np.median(part)) for part in parts)
    deviation = np.median(np.abs(np.concatenate([parts[0] - low, parts[1] - high])))
    # The halves of one normal or uniform distribution are at most 4 median deviations apart.
    is_separate = high - low > max(_MIN_CLUSTER_SEPARATION_DB, 7 * deviation) and min(map(len, parts)) >= 3
    return (low, high) if is_separate else None
