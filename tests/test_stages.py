"""Properties of every stage: batching, scripting, devices, gradients, autocast, empty input and a reference."""

import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import reference
import simulated
import torch
from helpers import (
    build_tiny_large_tagger,
    load_released_tagger,
    make_adapter_network,
    make_block_features,
    make_frames,
    pad_batch,
)
from scipy import ndimage
from torch.utils._pytree import tree_leaves, tree_map_only

from findsylls import Frames, Syllabifier, Syllables, cues, envelopes, features, poolers, segmenters, tagger
from findsylls.codebook import Codebook, TranscribedCodebook
from findsylls.encoders import SpeechEncoder, TransformersEncoder
from findsylls.encoders.windows import WindowedEncoder
from findsylls.model.config import get_stage_classes


class StageCase(NamedTuple):
    make: Callable
    input_kind: str
    reference_function: Callable | None = None  # None if another test file has the comparison
    tolerance: float = 1e-4  # against the reference, relative to its largest value
    needs_weights: bool = False  # whether the reference also takes the stage, for its weights


def make_codebook(**options):
    stage = Codebook(6, 12, **options)
    stage.centroids.copy_(torch.nn.functional.normalize(torch.randn(6, 12), dim=1))
    return stage


def make_encoder_factory(name, **options):
    return lambda tiny: SpeechEncoder.from_pretrained(tiny[name][0], 2, **options)


ENCODERS = {
    "hubert": make_encoder_factory("hubert"),
    "hubert in windows": make_encoder_factory("wav2vec2", window=0.72),
    "wavlm": make_encoder_factory("zerosyl", second_layer=3, margin=40),
    "vg-hubert": make_encoder_factory("vg-hubert", attention_layer=2),
    "whisper": lambda tiny: TransformersEncoder.from_pretrained(tiny["whisper"][0], (1, 3)),
    "whisper in windows": lambda tiny: TransformersEncoder.from_pretrained(tiny["whisper"][0], 2, window=0.72),
    "large network": lambda tiny: build_tiny_large_tagger(tiny, window=1.2).frontend,
    "adapter network": partial(make_adapter_network, window=1.2),
}
CASES = {
    "rms": StageCase(envelopes.RMS, "audio", reference.compute_rms),
    "intensity": StageCase(envelopes.Intensity, "audio", reference.compute_intensity),
    "lowpass": StageCase(envelopes.LowPass, "audio", reference.compute_lowpass),
    "hilbert": StageCase(envelopes.Hilbert, "audio", reference.compute_hilbert),
    "sbs": StageCase(envelopes.SBS, "audio", reference.compute_sbs),
    "gammatone": StageCase(envelopes.Gammatone, "audio", lambda x: reference.compute_gammatone_bands(x).sum(0), 0.05),
    "theta": StageCase(envelopes.Theta, "audio", reference.compute_theta, 0.02),
    "theta amplitude": StageCase(partial(envelopes.Theta, stride=10, normalize=False), "audio"),
    "periodicity": StageCase(envelopes.Periodicity, "audio", reference.compute_periodicity),
    "stack": StageCase(lambda: envelopes.Stack(envelopes.RMS(), envelopes.SBS()), "audio"),
    "log-mel": StageCase(features.LogMel, "audio", reference.compute_log_mel, 1e-3),
    "mfcc": StageCase(features.MFCC, "audio", reference.compute_mfcc),
    "causal network": StageCase(
        lambda: Syllabifier.from_preset().frontend, "audio", reference.run_causal_network, 1e-3, True
    ),
    "causal network with memory": StageCase(
        partial(tagger.CausalNetwork, 8, 16, memory=0.6), "audio", reference.run_causal_network, 1e-3, True
    ),
    "tagger network": StageCase(
        lambda: load_released_tagger().frontend, "audio", reference.run_tagger_network, 1e-3, True
    ),
    **{name: StageCase(make, "audio") for name, make in ENCODERS.items()},
    "tagger head": StageCase(partial(tagger.TaggerHead, 12), "features", reference.run_tagger_head, needs_weights=True),
    "large head": StageCase(
        partial(tagger.LargeHead, 12, 8, (1, 5)), "features", reference.run_large_head, needs_weights=True
    ),
    "local cosine": StageCase(cues.LocalCosine, "features", reference.compute_local_cosine),
    "featSSM": StageCase(cues.FeatSSM, "features", reference.compute_feat_ssm),
    "cls attention": StageCase(cues.CLSAttention, "features", lambda h: reference.scale_min_max(h.max(1))),
    "feature norm": StageCase(partial(cues.FeatureNorm, "z-score"), "features", reference.compute_feature_norm),
    "standardize": StageCase(cues.Standardize, "features", lambda h: (h - h.mean(0)) / h.std(0)),
    "channels": StageCase(
        lambda: cues.Channels(2, 9, cues.FeatSSM()), "features", lambda h: reference.compute_feat_ssm(h[:, 2:9])
    ),
    "min-max": StageCase(cues.MinMax, "trace", reference.scale_min_max),
    "local level": StageCase(cues.LocalLevel, "trace", reference.compute_local_level, 1e-3),
    "local level with memory": StageCase(
        partial(cues.LocalLevel, floor=0.55, memory=1.5),
        "trace",
        partial(reference.compute_local_level, floor=0.55, memory=1.5),
        1e-3,
    ),
    "peak detect": StageCase(segmenters.PeakDetect, "trace", reference.detect_peaks),
    "peak flanks": StageCase(segmenters.PeakFlanks, "trace", reference.segment_peak_flanks),
    "boundary peaks": StageCase(
        partial(segmenters.BoundaryPeaks, 0.1), "trace", partial(reference.segment_prominent_peaks, prominence=0.1)
    ),
    "convex hull": StageCase(
        partial(segmenters.ConvexHull, 4.5, 8.0), "voiced", partial(reference.segment_convex_hull, depth=4.5, floor=8)
    ),
    "rhythm guided": StageCase(segmenters.RhythmGuided, "voiced", reference.segment_rhythm_guided),
    "intensity peaks": StageCase(segmenters.IntensityPeaks, "voiced", reference.segment_intensity_peaks),
    "tag decoder": StageCase(segmenters.TagDecoder, "tracks", reference.decode_tags),
    "tag decoder with chains": StageCase(
        partial(segmenters.TagDecoder, chains=True, speaking=0.6),
        "tracks",
        partial(reference.decode_tags, chains=True, speaking=0.6),
    ),
    "greedy cosine": StageCase(partial(segmenters.GreedyCosine, 0.8, 2.6), "features", reference.segment_greedy_cosine),
    "greedy cosine, relative": StageCase(segmenters.GreedyCosine, "features", reference.segment_greedy_cosine),
    "mincut": StageCase(segmenters.MinCut, "features", reference.segment_min_cut),
    "mincut in chunks": StageCase(partial(segmenters.MinCut, piece=1.0), "features"),
    "knockout mincut": StageCase(segmenters.KnockoutMinCut, "features", reference.segment_knockout_min_cut),
    "least squares": StageCase(
        partial(segmenters.LeastSquares, 0.4, False), "features", partial(reference.segment_least_squares, delta=0.4)
    ),
    "cls threshold": StageCase(segmenters.CLSThreshold, "features", reference.segment_cls_threshold),
    "mean": StageCase(poolers.MeanPooler, "spans", partial(reference.pool_spans, reduce=np.mean)),
    "max": StageCase(poolers.MaxPooler, "spans", partial(reference.pool_spans, reduce=np.max)),
    "median": StageCase(poolers.MedianPooler, "spans", partial(reference.pool_spans, reduce=np.median)),
    "onc": StageCase(poolers.OnsetNucleusCoda, "spans", reference.pool_onset_nucleus_coda),
    "syllable embedding": StageCase(
        partial(tagger.SyllableEmbedding, 0, 12, 9, 5), "spans", reference.embed_syllables, needs_weights=True
    ),
    "transcriber": StageCase(
        partial(tagger.CTCTranscriber, 12, max_letters=3), "spans", reference.transcribe_syllables, 1e-6, True
    ),
    "codebook": StageCase(make_codebook, "embeddings"),
    "codebook with silence": StageCase(partial(make_codebook, spherical=True, silence=2), "embeddings"),
}


class StageHarness:
    """A stage, three input items of its kind, and methods to batch and run them."""

    def __init__(self, name, speech, request):
        self.case, self.speech = CASES[name], speech
        self.stage = self.case.make(request.getfixturevalue("tiny")) if name in ENCODERS else self.case.make()
        self.stage.eval().requires_grad_(False)
        self.is_segmenter = self.case.input_kind == "tracks" or "segmenters" in type(self.stage).__module__
        self.items = [self.make_item(size, seed) for seed, size in enumerate((140, 83, 61))]

    def make_item(self, size, seed):
        """About `size` frames of 20 ms."""
        random = np.random.default_rng(seed)

        def make_trace():
            wave = ndimage.gaussian_filter1d(random.normal(size=size + 9), 1.7)
            return np.maximum(reference.scale_min_max(wave)[:size] - 0.2, 0) + 0.01 * random.random(size)

        match self.case.input_kind:
            case "audio":  # the noise keeps logarithms of silence above rounding error
                samples = size * 320 + seed
                return self.speech[:samples].numpy() + 1e-3 * random.normal(size=samples).astype(np.float32)
            case "trace":
                return make_trace()
            case "voiced":
                return np.stack([50 * make_trace(), 2 * make_trace()], 1)
            case "tracks":
                return np.stack([make_trace(), make_trace() / 2, 2 * make_trace(), 1.5 * make_trace()], 1)
        return make_block_features(random, size)

    def make_spans(self, item):
        edges = np.arange(0.003, len(item) / 50, 0.131)
        return np.stack([edges[:-1], edges[:-1] + 0.004, edges[1:]], 1) if item.any() else np.zeros((0, 3))

    def make_batch(self, items):
        if self.case.input_kind == "audio":
            return pad_batch(items)
        frames = make_frames(items)
        if self.case.input_kind not in ("spans", "embeddings"):
            return (frames,)
        times, counts = pad_batch([self.make_spans(item) for item in items], 0.0)
        syllables = Syllables(*times.unbind(2), counts)
        if self.case.input_kind == "spans":
            return frames, syllables
        return (syllables._replace(embeddings=poolers.MeanPooler()(frames, syllables)),)

    def run_stage(self, items, stage=None, device="cpu"):
        """Each item's output, as an array without padding."""
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), self.make_batch(items))
        with torch.no_grad():
            out = (self.stage if stage is None else stage)(*inputs)
        tensors = [out] if torch.is_tensor(out) else [field for field in out if torch.is_tensor(field)]
        assert all(tensor.device.type == device and tensor.isfinite().all() for tensor in tensors)
        if torch.is_tensor(out):
            return [row[:count].cpu().numpy() for row, count in zip(out, inputs[1].counts, strict=True)]
        if hasattr(out, "values"):
            return [row[:count].float().cpu().numpy() for row, count in zip(out.values, out.lengths, strict=True)]
        units = [] if out.units is None else [out.units.float()]
        vowels = [] if out.vowel_start is None else [out.vowel_start, out.vowel_end]
        table = torch.stack([out.start, out.nucleus, out.end, *units, *vowels], 2)
        return [row[:count].cpu().numpy() for row, count in zip(table, out.counts, strict=True)]


@pytest.fixture(params=CASES)
def harness(request, speech):
    return StageHarness(request.param, speech, request)


def assert_outputs_close(actual, expected, tolerance=2e-4):
    for actual_item, expected_item in zip(actual, expected, strict=True):
        expected_item = np.asarray(expected_item)
        expected_item = expected_item[:, None] if expected_item.ndim == 1 else expected_item
        assert actual_item.shape == expected_item.shape and actual_item.size
        np.testing.assert_allclose(actual_item, expected_item, rtol=0, atol=tolerance * np.abs(expected_item).max())


def test_padded_batch_matches_single_items(harness):
    assert_outputs_close(harness.run_stage(harness.items), [harness.run_stage([item])[0] for item in harness.items])


def test_input_is_not_modified(harness):
    inputs = harness.make_batch(harness.items[:1])  # no padding, so the stage is not forced to copy it
    before = tree_map_only(torch.Tensor, torch.clone, inputs)
    harness.stage(*inputs)
    for actual_leaf, original_leaf in zip(tree_leaves(inputs), tree_leaves(before), strict=True):
        assert not torch.is_tensor(actual_leaf) or torch.equal(actual_leaf, original_leaf)


def test_scripted_saved_and_loaded_equals_eager(harness):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(harness.stage), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for items in (harness.items, harness.items[1:2], harness.items[:2]):
        assert_outputs_close(harness.run_stage(items, loaded), harness.run_stage(items))


def test_device_operations_do_not_grow_with_batch_size(harness, monkeypatch):
    """On the simulated accelerator, count the operations and host synchronizations of two batch sizes."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)  # it rejects this device type

    def count_operations(items):
        inputs = harness.make_batch(items)
        with simulated.SimulatedDeviceMode(), torch.no_grad():
            stage = harness.stage.to(simulated.DEVICE_TYPE)
            inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(simulated.DEVICE_TYPE), inputs)
            with simulated.count_operations() as counts:
                stage(*inputs)
        return counts

    small_batch, large_batch = count_operations(harness.items), count_operations(harness.items * 4)
    assert 0 < large_batch["operations"] < small_batch["operations"] + 9, "the stage loops over items"
    # Only these iterate: over syllable lengths, over peaks, or in a bisection.
    iterative = (poolers.MedianPooler, segmenters.RhythmGuided, segmenters.IntensityPeaks, segmenters.LeastSquares)
    max_reads = 39 if isinstance(harness.stage, iterative) else 7
    assert large_batch["reads"] <= max_reads


def test_accelerator_matches_cpu(harness, accelerator):
    expected = harness.run_stage(harness.items)
    assert_outputs_close(harness.run_stage(harness.items, harness.stage.to(accelerator), accelerator), expected, 1e-3)


def test_autocast_output_is_close(harness):
    expected = harness.run_stage(harness.items)
    with torch.autocast("cpu", torch.bfloat16):
        actual = harness.run_stage(harness.items)
    assert_outputs_close(actual, expected, 0.1 if isinstance(harness.stage, WindowedEncoder) else 1e-5)


def is_key_bias(name):
    """Softmax is invariant to the key bias, so its gradient is zero."""
    return name.endswith("k_proj.bias")


def test_gradients_reach_input_and_weights(harness):
    inputs = tree_map_only(torch.Tensor, torch.nan_to_num, harness.make_batch([*harness.items, 0 * harness.items[0]]))
    source = inputs[0] if torch.is_tensor(inputs[0]) else getattr(inputs[0], "embeddings", inputs[0][0])
    source.requires_grad_()
    out = harness.stage.requires_grad_()(*inputs)
    if isinstance(out, Syllables) and out.embeddings is None:
        assert not out.start.requires_grad  # a segmenter must not retain the autograd graph
        return
    if isinstance(harness.stage, tagger.CTCTranscriber):
        assert out.dtype == torch.int64
        return
    out = out if torch.is_tensor(out) else out.values if isinstance(out, Frames) else out.embeddings
    (out * torch.randn_like(out)).sum().backward()
    assert source.grad.isfinite().all() and all(row.any() for row in source.grad[:3])
    unused = ["norm.weight", "norm.bias"] * getattr(harness.stage, "pre_norm", False)  # it follows the last block
    for name, weight in harness.stage.named_parameters():
        assert name in unused or (weight.grad.isfinite().all() and (weight.grad.any() or is_key_bias(name))), name


def test_empty_short_and_silent_items_give_no_syllables(harness):
    full_item = harness.items[0]
    short_item = full_item[: 160 if harness.case.input_kind == "audio" else 1]
    degenerate = [full_item[:0], short_item * 0, full_item * 0]
    for items in (*([item] for item in degenerate), [*degenerate, full_item]):
        outputs = harness.run_stage(items)[:3]  # run_stage asserts finite outputs
        if harness.is_segmenter or harness.case.input_kind in ("spans", "embeddings"):
            assert not any(map(len, outputs))
        elif isinstance(harness.stage, tagger.CausalNetwork | tagger.TaggerNetwork):
            if harness.stage.channels != 128:  # random weights, for which there is no head
                continue
            # Its frames vary near the item's ends, so check the nucleus logits instead.
            head = (
                Syllabifier.from_preset() if isinstance(harness.stage, tagger.CausalNetwork) else load_released_tagger()
            ).cue
            assert all(head.compute_logits(torch.tensor(output)[None])[..., 0].lt(-1).all() for output in outputs)
        elif not isinstance(harness.stage, tagger.LargeNetwork | tagger.AdapterNetwork | tagger.LargeHead):
            # test_audio.py has the presets of those three.
            rows = [
                output.reshape(-1, 6) if isinstance(harness.stage, tagger.TaggerHead) else output for output in outputs
            ]
            assert all(np.ptp(output, axis=0).max() < 1e-3 for output in rows if len(output))
    harness.run_stage([short_item])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.reference_function])
def test_stage_matches_reference(name, speech, request):
    harness = StageHarness(name, speech, request)
    items = [item.astype(np.float32).astype(float) for item in harness.items]
    weights = [harness.stage] * harness.case.needs_weights
    if harness.case.input_kind == "spans":
        expected = [harness.case.reference_function(item, harness.make_spans(item), 50, *weights) for item in items]
    else:
        expected = [np.array(harness.case.reference_function(item, *weights)) for item in items]
    actual = harness.run_stage(items)
    if harness.is_segmenter:
        expected = [(positions / 50).clip(min=0) for positions in expected]
    assert_outputs_close(actual, expected, harness.case.tolerance)


def test_cases_cover_every_stage_class(speech, request):
    tested = {type(module) for name in CASES for module in StageHarness(name, speech, request).stage.modules()}
    assert set(get_stage_classes().values()) - {TranscribedCodebook} <= tested  # test_transcription.py has that one


@pytest.mark.parametrize("name", ["rms", "intensity", "lowpass", "hilbert", "sbs", "log-mel"])
def test_frame_offset_and_rate_are_accurate(name):
    time = torch.arange(48_000) / 16_000
    burst = torch.sin(2 * torch.pi * 500 * time) * torch.exp(-0.5 * ((time - 1.5) / 0.04) ** 2)
    frames = CASES[name].make()(burst[None], torch.tensor([48_000]))
    weight = (10 ** (frames.values[0] / 10) if name in ("intensity", "log-mel") else frames.values[0]).sum(1)
    center = frames.offset + (weight * torch.arange(len(weight))).sum() / weight.sum() / frames.rate
    assert center == pytest.approx(1.5, abs=5e-4)


def test_sbs_filters_short_item_in_one_pass(speech):
    clip = speech[6000:9000]
    assert_outputs_close(
        [envelopes.SBS()(*pad_batch([clip])).values[0].numpy()], [reference.compute_sbs(clip.double().numpy())]
    )


def test_theta_delays_match_published_values():
    assert (envelopes.Theta(5, 0.5).delay, envelopes.Theta(8, 0.6).delay) == (30, 19)


def test_tag_decoder_finds_centers_of_symmetric_bumps():
    """Every bump is symmetric and isolated, so each time is a bump's center for any decoder settings."""

    def make_bumps(*centers):
        return 0.9 * np.exp(-0.5 * ((np.arange(300)[:, None] - centers) / 2.0) ** 2).sum(1)

    speech, vowel = np.zeros((2, 300))
    speech[15:106] = speech[155:226] = 1
    vowel[35:46] = vowel[77:84] = vowel[180:201] = 1
    tracks = np.stack([make_bumps(40, 80, 190), make_bumps(20, 60, 100, 160, 220), speech, vowel], 1)
    actual = segmenters.TagDecoder()(make_frames([tracks], rate=100.0))
    times = torch.cat([actual.start, actual.nucleus, actual.end, actual.vowel_start, actual.vowel_end]).T
    expected = [[20, 40, 60, 34.5, 45.5], [60, 80, 100, 76.5, 83.5], [160, 190, 220, 179.5, 200.5]]
    np.testing.assert_allclose(100 * times, expected, atol=0.02)
