"""Reference implementations: sequential, in float64, one item at a time, written from the methods' definitions."""

import math
from itertools import compress, groupby, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal, special


def scale_min_max(y):
    return (y - y.min()) / np.ptp(y)


def compute_cosine(a, b):
    return a @ b / math.sqrt((a @ a + 1e-8) * (b @ b + 1e-8))


def find_runs(mask):
    edges = np.flatnonzero(np.diff(np.r_[0, mask, 0]))
    return list(zip(edges[::2], edges[1::2], strict=True))


def compute_rms(x):
    return np.sqrt((sliding_window_view(np.pad(x, 512), 1024)[::256] ** 2).mean(1))


def compute_intensity(x):
    frames, window = sliding_window_view(np.pad(x, 1024), 2048)[::256], np.kaiser(2048, 20)
    return 10 * np.log10((frames - frames.mean(1, keepdims=True)) ** 2 @ window / window.sum() + 1e-20)


def compute_lowpass(x):
    return signal.sosfiltfilt(signal.butter(4, 5, fs=16000, output="sos"), np.pad(np.abs(x), 32000))[32000:-32000]


def compute_hilbert(x):
    return np.abs(signal.hilbert(x))


def compute_sbs(x):
    frames = sliding_window_view(x, 256)[::160]
    spectrum = np.abs(np.fft.rfft((frames - frames.mean(1, keepdims=True)) * signal.get_window("hamming", 256)))
    difference = np.maximum(0, spectrum[:, 1:48].sum(1) - spectrum[:, 48:128].sum(1))
    window = np.hamming(7)
    smooth = (
        signal.filtfilt(window, 1, difference) if len(difference) > 21 else signal.convolve(difference, window, "same")
    )
    return smooth / smooth.max()


def compute_gammatone_bands(x):
    bands = []
    for center in 50 * 150 ** (np.arange(20) / 19):
        r, angle = (math.exp(-2 * math.pi * 1.019 * (24.7 + center / 9.26449) / 16000), 2 * math.pi * center / 16000)
        slopes = [sign * (math.sqrt(2) + offset) for sign in (1, -1) for offset in (1, -1)]
        sections = [
            [1, -r * (math.cos(angle) + s * math.sin(angle)), 0, 1, -2 * r * math.cos(angle), r * r] for s in slopes
        ]
        gain = abs(signal.sosfreqz(sections, [angle])[1][0])
        bands.append(
            signal.resample_poly(compute_hilbert(signal.sosfilt(sections, np.pad(x, 8000)) / gain), 1, 16)[500:-500]
        )
    return np.array(bands)


def compute_theta(x):
    w = 2 * math.pi * 5 / 1000
    bands = compute_gammatone_bands(x)
    displacement = signal.lfilter([w * w], [1, -(2 - w * w - w / 0.5), 1 - w / 0.5], np.pad(bands, [(0, 0), (0, 500)]))
    displacement = displacement[:, 30 : 30 + bands.shape[1]]
    return scale_min_max(np.log10(np.sort(displacement - displacement.min() + 1e-5, 0)[-10:]).sum(0))


def compute_periodicity(x):
    trace = []
    for frame in sliding_window_view(x, 400)[::160]:
        r = np.correlate(frame, frame, "full")[399:]
        p = 400 * r[40:241] / ((400 - np.arange(40, 241)) * r[0]) if r[0] else np.zeros(201)
        peaks = [p[i] for i in range(1, 200) if p[i - 1] < p[i] >= p[i + 1]]
        trace.append(max(peaks) if peaks else p.max())
    return np.array(trace)


def compute_mel_decibels(x, bands):
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    triangles = [
        np.interp(np.arange(201) * 40, edges[k : k + 3], [0, 2 / (edges[k + 2] - edges[k]), 0]) for k in range(bands)
    ]
    frames = sliding_window_view(np.pad(x, 200), 400)[::320] * signal.get_window("hann", 400)
    level = 10 * np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2 @ np.transpose(triangles), 1e-10))
    return np.maximum(level, level.max() - 80)


def compute_log_mel(x):
    return compute_mel_decibels(x, 80) - compute_mel_decibels(x, 80).max()


def compute_mfcc(x):
    return fft.dct(compute_mel_decibels(x, 40), norm="ortho")[:, :13]


def compute_local_cosine(h):
    neighbours = [np.r_[h[max(t - 5, 0) : t], h[t + 1 : t + 6]].mean(0) for t in range(len(h))]
    return scale_min_max(np.array(list(map(compute_cosine, h, neighbours))))


def compute_feat_ssm(h):
    return scale_min_max(np.array([np.mean([compute_cosine(a, b) for b in h]) for a in h]))


def compute_feature_norm(h):
    norm = np.linalg.norm(h, axis=1)
    return ndimage.uniform_filter1d((norm - norm.mean()) / norm.std(), 3, mode="nearest")


def compute_local_level(y, floor=0.0, memory=0.0):
    def dilate_trace(x):
        return ndimage.maximum_filter1d(x, 61, mode="nearest")

    def compute_sustained_level(side):
        return side.max() * max(0.25 * side.max() / (side.sum() / 31), 1) ** 6 if side.any() else np.inf

    excess = np.maximum(y - 2 * dilate_trace(-dilate_trace(-y)), 0)
    sides = [
        min(compute_sustained_level(excess[max(t - 30, 0) : t + 1]), compute_sustained_level(excess[t : t + 31]))
        for t in range(len(y))
    ]
    level = np.maximum(-dilate_trace(-dilate_trace(y)), np.minimum(0.2 * dilate_trace(dilate_trace(y)), sides))
    smoothed = np.convolve(excess, np.ones(11) / 11, "same")
    recent_level = memory * np.array([smoothed[max(t - 120, 0) : t + 56].max() for t in range(len(y))])
    return np.sqrt(excess / np.maximum(level, recent_level).clip(min=floor) + 1e-6) - 1e-3


def find_extrema(y, delta, lookahead):
    """(position, is_peak) of each event after the first."""
    events, target, high, low = [], None, None, None
    for i in range(len(y) - lookahead):
        high = i if high is None or y[i] > y[high] else high
        low = i if low is None or y[i] < y[low] else low
        upcoming = y[i : i + lookahead]
        if target != "valley" and y[i] < y[high] - delta and upcoming.max() < y[high]:
            events.append((high, True))
            target, high, low = "valley", None, None
        elif target != "peak" and y[i] > y[low] + delta and upcoming.min() > y[low]:
            events.append((low, False))
            target, high, low = "peak", None, None
    return events[1:]


def detect_peaks(
    y, delta=0.01, lookahead=1, min_length=2.5, max_length=None, merge_distance=2.5, ratio=None, min_height=0.0
):
    """Limits are in frames. Like the segmenters below, it returns positions in frames."""
    events = find_extrema(y, delta, lookahead)
    peaks, valleys = [p for p, up in events if up], [p for p, up in events if not up]
    if not peaks:
        return []
    if ratio:
        adjacent = [[p for p in peaks if p < v][-1:] + [p for p in peaks if p > v][:1] for v in valleys]
        valleys = [v for v, both in zip(valleys, adjacent, strict=True) if y[v] <= ratio * max(y[both])]
    chains = [[0]]
    for valley in [*valleys, len(y) - 1]:
        chains[-1].append(valley) if valley - chains[-1][-1] <= merge_distance else chains.append([valley])
    out = []
    for a, b in pairwise(min(chain, key=y.__getitem__) for chain in chains):
        peak = max((p for p in peaks if a < p < b), key=y.__getitem__, default=None)
        too_long = max_length and b - a > max_length and a > 0 and b < len(y) - 1
        if peak and b - a >= min_length and not too_long and (not min_height or y[peak] >= min_height * y.max()):
            out.append((a, peak, b))
    return out


def add_nuclei(h, spans):
    """Convert frame spans [a, b) to syllables, whose edges lie half a frame outside the frame centers."""
    out = []
    for a, b in spans:
        score = np.array([np.mean([compute_cosine(u, v) for v in h[a:b]]) for u in h[a:b]])
        out.append((a - 0.5, a + np.argmax(score >= score.max() - 1e-5 * abs(score.max())), b - 0.5))
    return out


def segment_greedy_cosine(h, threshold=0.8):
    spans = []
    for first, last in find_runs(np.linalg.norm(h, axis=1) >= 2.6):
        edges, prototype = [first], h[first]
        for t in range(first + 1, last):
            if compute_cosine(prototype, h[t]) >= threshold:
                prototype = ((t - first) * prototype + h[t]) / (t - first + 1)
            else:
                edges.append(t)
                prototype = h[t]
        a = first
        for b, e in pairwise([*edges[1:], last]):
            left, right = h[a:b].mean(0), h[b:e].mean(0)
            if compute_cosine(left, right) < threshold:
                lo, hi = max(a, b - max(1, (b - a) // 2)), min(e, b + max(1, (e - b) // 2))
                fits = [
                    sum(compute_cosine(h[t], left if t < edge else right) for t in range(lo, hi))
                    for edge in range(lo, hi)
                ]
                spans.append((a, lo + int(np.argmax(fits))))
                a = spans[-1][1]
        spans.append((a, last))
    return add_nuclei(h, [(a, b) for a, b in spans if b > a])


def find_best_edges(compute_cost, size, segments, lengths, at_most=False):
    """For each number of segments, the edges with the minimum total cost."""
    costs = {(a, a + n): compute_cost(a, a + n) for a in range(size) for n in lengths if a + n <= size}
    table = [{0: (0.0, [0])}]
    for _ in range(segments):
        row = {0: (0.0, [0])} if at_most else {}
        for (a, b), value in costs.items():
            if a in table[-1] and table[-1][a][0] + value < row.get(b, [math.inf])[0]:
                row[b] = table[-1][a][0] + value, [*table[-1][a][1], b]
        table.append(row)
    return [row.get(size, [None, None])[1] for row in table]


def segment_min_cut(h, segments=None, merge=0.3, cosine=False, lengths=range(3, 50)):
    vectors = h / np.linalg.norm(h, axis=1, keepdims=True) if cosine else h
    w = vectors @ vectors.T
    w = w - w.min() + 1e-7

    def compute_cost(a, b):
        inner, volume = w[a:b, a:b].sum(), w[a:b].sum()
        return (volume - inner) / (volume - inner / 2)

    edges = find_best_edges(compute_cost, len(h), segments or math.ceil(len(h) / 10), lengths)[-1]
    while merge is not None and len(edges) > 3:
        means = [h[a:b].mean(0) for a, b in pairwise(edges)]
        similarities = [compute_cosine(*pair) for pair in pairwise(means)]
        if max(similarities) < merge:
            break
        del edges[1 + int(np.argmax(similarities))]
    return add_nuclei(h, pairwise(edges))


def segment_least_squares(h, delta):
    def compute_cost(a, b):
        return ((h[a:b] - h[a:b].mean(0)) ** 2).sum() / h.shape[1]

    high = len(h) // 5
    best = low = high // 3
    edges = find_best_edges(compute_cost, len(h), high, range(3, 36), at_most=True)
    while low <= high:
        middle = (low + high) // 2
        if np.quantile([compute_cost(a, b) / (b - a) for a, b in pairwise(edges[middle])], 0.75) > delta:
            best, low = middle, middle + 1
        else:
            high = middle - 1
    return add_nuclei(h, pairwise(edges[best]))


def segment_cls_threshold(attention):
    spans = find_runs((attention >= np.quantile(attention, 0.9, axis=0)).any(1))
    spans = [(a, b) for a, b in spans if b - a > 1] or spans
    return [(a - 0.5, a + attention[a:b].sum(1).argmax(), b - 0.5) for a, b in spans]


def segment_prominent_peaks(y, prominence=0.45):
    edges = [0, *signal.find_peaks(y, prominence=prominence)[0], len(y)]
    return [(a - 0.5, a + y[a:b].argmin(), b - 0.5) for a, b in pairwise(edges)]


def segment_convex_hull(channels, depth, floor):
    y, voicing = channels.T

    def split_segment(a, b):
        segment = y[a : b + 1]
        gap = np.minimum(np.maximum.accumulate(segment), np.maximum.accumulate(segment[::-1])[::-1]) - segment
        cut = a + gap.argmax()
        return split_segment(a, cut) + split_segment(cut, b) if gap.max() > depth else [(a, a + segment.argmax(), b)]

    return [
        segment_span
        for a, b in find_runs((y >= floor) & (voicing >= 0.4))
        for segment_span in split_segment(a, b - 1)
        if segment_span[2] - segment_span[0] >= 2.5
    ]


def segment_rhythm_guided(channels):
    y, voicing = scale_min_max(channels[:, 0]), channels[:, 1]
    strong, weak = (np.array([top for _, top, _ in detect_peaks(y, delta)]) for delta in (0.3, 0.08))
    nuclei = set(strong)
    if len(strong) >= 2:
        fits = [(rate / 10, phase / 64) for rate in np.linspace(0.9, 1.1, 129) for phase in range(64)]
        rate, phase = min(fits, key=lambda fit: ((1 - np.cos(2 * np.pi * (strong * fit[0] + fit[1]))) ** 2).sum())
        for crest in (np.arange(-1, len(y) * rate + 2) - phase) / rate:
            nearest = weak[np.abs(weak - crest).argmin()]
            if np.abs(strong - crest).min() > 0.5 / rate > abs(nearest - crest):
                nuclei.add(nearest)
    nuclei = sorted(p for p in nuclei if voicing[p] >= 0.4)
    edges = [0, *((a + b) / 2 for a, b in pairwise(nuclei)), len(y) - 1]
    return [(a, p, b) for p, (a, b) in zip(nuclei, pairwise(edges), strict=False)]


def segment_intensity_peaks(channels):
    y, voicing = channels.T
    loud = y > np.quantile(y, 0.99) - 25
    sounding, pause = np.zeros(len(y), bool), np.zeros(len(y), bool)
    for a, b in find_runs(loud):
        sounding[a:b] = b - a >= 5
    for a, b in find_runs(~sounding):
        pause[a:b] = b - a >= 15
    peaks = [t for t in range(1, len(y) - 1) if y[t - 1] < y[t] >= y[t + 1] and loud[t]]
    nuclei = [p for p, q in pairwise(peaks) if y[p] - y[p:q].min() > 2 and not pause[p] and voicing[p] >= 0.25]
    dips = [0, *(p + y[p:q].argmin() for p, q in pairwise(nuclei)), len(y)]
    intervals = [next((a, b - 1) for a, b in find_runs(~pause) if a <= p < b) for p in nuclei]
    return [(max(u, a), p, min(v, b)) for p, (u, v), (a, b) in zip(nuclei, pairwise(dips), intervals, strict=False)]


def segment_peak_flanks(trace):
    y = np.pad(trace, 2)
    peaks = [p - (y[p - 1] > y[p]) for p, up in find_extrema(y, 0.05, 1) if up and max(y[p - 1], y[p]) >= 0.2]
    gaps = []
    for left, right in pairwise([None, *peaks, None] if peaks else []):
        span = np.arange(left or 0, right or len(y))
        low = y[span].min()
        fall = span[y[span] <= low + 0.25 * ((y[left] if left else 0) - low)][0]
        rise = span[y[span] <= low + 0.25 * ((y[right] if right else 0) - low)][-1]
        gaps.append((fall, rise, not left or not right or rise - fall > 12.5))
    nuclei = []
    for p, ((_, rise, _), (fall, _, _)) in zip(peaks, pairwise(gaps), strict=True):
        nuclei.append(np.average(np.arange(rise + 1, fall), weights=np.maximum(y[rise + 1 : fall] - y[p] * 2 / 3, 0)))
    starts, ends = [], []
    for k, (fall, rise, pause) in enumerate(gaps):
        boundary = None if pause else np.clip(fall + 0.3 * (rise - fall), nuclei[k - 1] + 0.25, nuclei[k] - 0.25)
        ends.append(fall + 2.5 if pause else boundary)
        starts.append(rise - 2.5 if pause else boundary)
    return [(a - 2, p - 2, min(b - 2, len(trace))) for a, p, b in zip(starts, nuclei, ends[1:], strict=False)]


def pool_spans(h, times, rate, reduce):
    first = [min(round(start * rate), len(h) - 1) for start, _, _ in times]
    return np.array(
        [reduce(h[a : max(round(end * rate), a + 1)], axis=0) for a, (_, _, end) in zip(first, times, strict=True)]
    )


def pool_onset_nucleus_coda(h, times, rate):
    sample_times = [
        (start + 0.3 * (nucleus - start), nucleus, nucleus + 0.7 * (end - nucleus)) for start, nucleus, end in times
    ]
    return np.array([np.concatenate([h[min(round(t * rate), len(h) - 1)] for t in triple]) for triple in sample_times])


def decode_tags(
    tracks,
    rate=50,
    threshold=0.3,
    separation=0.375,
    pause=0.4,
    sharpness=3.2,
    blur=0.02,
    reach=0.7,
    chains=False,
    shortest=0.0,
    speaking=0.0,
    outermost=False,
):
    """`TagDecoder`: the start, nucleus, end, vowel start and vowel end of each syllable, in frames."""
    size, reach, radius, outermost = len(tracks), int(reach * rate), int(0.03 * rate), chains and outermost
    raw_nucleus, raw_boundary, speech, vowel = tracks.T
    nucleus = ndimage.uniform_filter1d(raw_nucleus, 3, mode="constant")
    boundary = ndimage.uniform_filter1d(raw_boundary, 2 * int(blur * rate) + 1, mode="constant") * (1 - 0.8 * nucleus)
    candidates = [
        t
        for t in range(size)
        if nucleus[t] > nucleus[max(t - radius, 0) : t].max(initial=threshold)
        and nucleus[t] >= nucleus[t : t + radius + 1].max()
        and speech[t] >= speaking
    ]

    def is_linked(a, b):
        dip = 1 - nucleus[a:b].min() / min(nucleus[a], nucleus[b])
        return raw_boundary[a:b].max() + dip / 4 < separation and b - a <= reach // 2

    # Each nucleus is (first, peak, last): its start is searched from `first`, and its end from `last`.
    if chains:
        splits = [k for k, pair in enumerate(pairwise(candidates), 1) if not is_linked(*pair)]
        groups = np.split(candidates, splits) if candidates else []
        peaks = [group[nucleus[group].argmax()] for group in groups]
        nuclei = [(g[0], p, g[-1]) if outermost else (p, p, p) for g, p in zip(groups, peaks, strict=True)]
    else:
        weaker = {a if nucleus[a] < nucleus[b] else b for a, b in pairwise(candidates) if is_linked(a, b)}
        nuclei = [(t, t, t) for t in candidates if t not in weaker]

    def find_edge(anchor, limit, step):
        frames, weights, pause_frames = [], [], 0
        for t in range(anchor + step, limit, step)[:reach]:
            pause_frames += speech[t] < pause
            if pause_frames <= 3:
                frames.append(t)
                weights.append(max(boundary[t], 0.3) if t in (0, size - 1) and not pause_frames else boundary[t])
        if not any(weights):
            return anchor
        return np.average(frames, weights=np.divide(weights, max(weights)) ** (sharpness * (2 if pause_frames else 1)))

    def find_spans(nuclei):
        previous, following = [-1, *(last for *_, last in nuclei)], [*(first for first, *_ in nuclei), size]
        return [
            [find_edge(first, previous[k], -1), find_edge(last, following[k + 1], 1)]
            for k, (first, _, last) in enumerate(nuclei)
        ]

    nuclei = list(compress(nuclei, [end - start >= shortest * rate for start, end in find_spans(nuclei)]))
    spans = find_spans(nuclei)
    for left, right in pairwise(spans):
        if right[0] - left[1] < 0.05 * rate:
            left[1] = right[0] = (left[1] + right[0]) / 2
    syllables = []
    # An edge can lie within float32 rounding of a frame, and is then on that frame.
    for (_, peak, _), (start, end) in zip(nuclei, np.float32(spans).tolist(), strict=True):
        frames = np.array([t for t in range(size) if start < t < end and (outermost or abs(t - peak) <= reach)], int)
        if end > start:
            center = np.clip(np.average(frames, weights=nucleus[frames]) if len(frames) else peak, start, end)
            vowel_mass, after_center = (2 * vowel[frames] - 0.5).clip(0, 1), (frames - center + 0.5).clip(0, 1)
            before, after = max(vowel_mass @ (1 - after_center), 1), max(vowel_mass @ after_center, 1)
            syllables.append((start, center, end, max(center - before, start), min(center + after, end)))
    return syllables


def run_tagger_head(hidden, head):
    logits = (hidden @ head.linear.weight.double().numpy().T + head.linear.bias.numpy()).reshape(2 * len(hidden), -1)
    return 1 / (1 + np.exp(-logits))


def _apply_layer_norm(rows, norm):
    return (rows - rows.mean(1, keepdims=True)) / np.sqrt(
        rows.var(1, keepdims=True) + 1e-5
    ) * norm.weight.numpy() + norm.bias.numpy()


def _apply_gelu(values):
    return values * special.ndtr(values)


def _run_residual_blocks(hidden, blocks):
    for block in blocks:
        normed = np.pad(_apply_layer_norm(hidden, block.norm), [(block.dilation, block.dilation), (0, 0)])
        taps = np.hstack([normed[k * block.dilation :][: len(hidden)] for k in range(3)])
        hidden = hidden + _apply_gelu(taps @ block.taps.weight.numpy().T + block.taps.bias.numpy())
    return hidden


def run_tagger_network(x, network):
    energy = np.abs(fft.rfft(sliding_window_view(x, 400)[::160] * signal.get_window("hann", 400))) ** 2
    energy = energy @ network.mel.filters.numpy()
    level = [energy[max(t - 100, 0) : t + 21].max() for t in range(len(energy))]
    features = np.pad(np.log(energy / np.array(level)[:, None] + 1e-6) / 4 + 2, [(2, 2), (0, 0)])
    windows = sliding_window_view(features, 6, 0)[::2][: len(energy) // 2]
    hidden = np.einsum("tbk,cbk->tc", windows, network.stem.weight.numpy()) + network.stem.bias.numpy()
    return _apply_layer_norm(_run_residual_blocks(hidden, network.blocks), network.norm)


def run_causal_network(x, network):
    """Computed at the input's frame positions, so that the output for a frame is delayed by 16 frames."""
    energy = np.abs(fft.rfft(sliding_window_view(x, 400)[::160] * signal.get_window("hann", 400))) ** 2
    frames = len(energy) // 2
    energy = np.pad(energy @ network.mel.filters.numpy(), [(0, 40 - len(energy) % 4), (0, 0)])
    total = energy.sum(1)
    initial_level = sliding_window_view(total[:160], 8).min(1).max()
    memory = round(100 * (network.memory or 3))
    sustained = sliding_window_view(np.r_[[initial_level] * (memory + 7), total], 8).min(1)
    far = sliding_window_view(sustained, memory + 1).max(1).clip(1e-11)
    near = sliding_window_view(np.pad(energy.max(1), (105, 0)), 105).max(1).clip(1e-11)
    delayed = np.pad(energy, [(4, 0), (0, 0)])[:-4]
    levels = np.c_[delayed / near[1:, None], (delayed.sum(1) / far).clip(max=100)]
    features = np.c_[np.log(levels + 1e-6) / 4 + 2, np.diff(np.log(near)).clip(-3, 3)]

    def apply_linear(rows, layer):
        return rows @ layer.weight.numpy().T + layer.bias.numpy()

    def run_blocks(hidden, blocks):
        for block in blocks:
            if not hasattr(block, "dilation"):
                values = apply_linear(_apply_layer_norm(hidden, block.norm), block.down).clip(min=0)
                maxima = [values[max(0, step - memory // 4) : step + 1].max(0) for step in range(len(values))]
                hidden = hidden + apply_linear(np.array(maxima), block.up)
                continue
            extended = np.pad(hidden, [(2 * block.dilation, 0), (0, 0)])
            taps = np.hstack(
                [_apply_layer_norm(extended, block.norm)[k * block.dilation :][: len(hidden)] for k in range(3)]
            )
            hidden = (extended[1:-1] if block.dilation == 1 else hidden) + apply_linear(
                _apply_gelu(apply_linear(taps, block.taps)), block.mix
            )
        return hidden

    stacked = sliding_window_view(np.pad(features, [(2, 0), (0, 0)]), 4, 0)[::2].transpose(0, 2, 1)
    hidden = run_blocks(apply_linear(stacked.reshape(len(stacked), -1), network.stem), network.fine)
    hidden = run_blocks(apply_linear(hidden.reshape(len(hidden) // 2, -1), network.inlet), network.blocks)
    return apply_linear(_apply_layer_norm(hidden, network.norm), network.outlet).reshape(-1, network.channels)[16:][
        :frames
    ]


def run_large_head(h, head):
    hidden = _run_residual_blocks(h @ head.inlet.weight.numpy().T + head.inlet.bias.numpy(), head.blocks)
    return run_tagger_head(_apply_layer_norm(hidden, head.norm), head.out)


def embed_syllables(h, times, rate, pooler):
    rows = []
    for start, _, end in times:
        fraction = np.linspace(0, 1, 16)
        points = np.stack([np.interp((start + fraction * (end - start)) * rate, range(len(h)), c) for c in h.T], 1)
        parts = [np.average(points, 0, np.exp(-(((fraction - center) / 0.2) ** 2))) for center in (1 / 6, 1 / 2, 5 / 6)]
        hidden = _apply_gelu(pooler.expand.weight.numpy() @ np.concatenate(parts) + pooler.expand.bias.numpy())
        vector = pooler.project.weight.numpy() @ hidden + pooler.project.bias.numpy()
        rows.append(vector / np.linalg.norm(vector))
    return np.array(rows)


def transcribe_syllables(values, times, rate, transcriber):
    alphabet, vowel_count = "\0" + transcriber.vowels + transcriber.consonants, len(transcriber.vowels)
    logits = values @ transcriber.linear.weight.numpy().T + transcriber.linear.bias.numpy()
    scores = special.log_softmax(logits, 1)
    classes = np.zeros(len(scores), int)
    for letter, run in groupby(range(len(scores)), scores.argmax(1).__getitem__):
        classes[max(run, key=scores[:, letter].__getitem__)] = letter
    starts = np.maximum(times[:, 0] - transcriber.margin, np.r_[-1, times[:-1, 2]])
    ends = np.minimum(times[:, 2] + transcriber.margin, np.r_[starts[1:], np.inf])
    rows = np.zeros((len(times), transcriber.max_letters), int)
    for row, start, end in zip(rows, starts, ends, strict=True):
        frames = [frame for frame in range(len(scores)) if start <= frame / rate < end]
        if not any(1 <= classes[frame] <= vowel_count for frame in frames):
            vowel_scores = scores[:, 1 : 1 + vowel_count]
            best = max(frames, key=lambda frame: (classes[frame] == 0, vowel_scores[frame].max()))
            classes[best] = 1 + vowel_scores[best].argmax()
        letters = [ord(alphabet[letter]) for letter, _ in groupby(filter(None, classes[frames]))]
        row[: len(letters)] = letters[: len(row)]
    return rows


def segment_knockout_min_cut(channels):
    h, gate = np.split(channels, 2, 1)
    syllables = []
    for a, b in find_runs(np.linalg.norm(gate, axis=1) > 2):
        syllables += [
            np.add(span, a)
            for span in (
                segment_min_cut(h[a:b], lengths=range(1, 151)) if b - a > 10 else add_nuclei(h[a:b], [(0, b - a)])
            )
        ]
    return syllables
