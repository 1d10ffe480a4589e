"""The composed model: input validation, saving, export, and use as a submodule in training code."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import simulated
import torch
from conftest import ROOT
from helpers import (
    UNVERIFIED_FAMILIES,
    add_codebook,
    assert_equal,
    build_preset,
    build_tiny_large_tagger,
    compute_agreement,
    get_times,
    pad_batch,
)
from torch import nn

from findsylls import Frames, InputError, Syllabifier, envelopes, features
from findsylls.export import export
from findsylls.poolers import MeanPooler
from findsylls.presets import PRESETS
from findsylls.segmenters import PeakDetect

# The simulated accelerator takes seconds for each third-party encoder, whose stages test_stages.py already runs on it.
ACCELERATOR_PRESETS = [
    pytest.param(name, marks=[pytest.mark.slow] if any(family in name for family in UNVERIFIED_FAMILIES) else [])
    for name in PRESETS
]


def test_input_shapes_and_types_are_equivalent(tagger, speech):
    expected = tagger(speech[None], torch.tensor([len(speech)]))
    for waveform in (speech, speech.numpy(), speech.double(), speech[None, None]):
        assert_equal(tagger(waveform), expected)
    assert_equal(tagger(speech[None], [len(speech)]), expected)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((torch.zeros(900, dtype=torch.int16),), "float samples"),
        ((torch.zeros(1, 2, 900),), r"\(batch, time\)"),
        ((torch.zeros(16_000, 2),), r"\(batch, time\)"),
        ((torch.zeros(2, 900), torch.tensor([900, 901])), "from 0 to the waveform's 900"),
        ((torch.zeros(2, 900), torch.tensor([1.0, 0.5])), "integer sample counts"),
        ((torch.zeros(2, 900), torch.tensor([900])), "one for each item"),
        ((torch.rand(40_000), 16_000), "sample_rate=16000"),
        ((torch.rand(2, 90_000), np.int64(44_100)), "sample_rate=44100"),
        ((torch.zeros(900), None, 1), "Unsupported sample rate 1"),
        ((torch.full([900], torch.nan),), "finite"),
    ],
)
def test_invalid_input_raises_error(arguments, reason, tagger):
    with pytest.raises((TypeError, ValueError), match=reason):
        tagger(*arguments)


@pytest.mark.parametrize("lengths", [torch.tensor(16_000), torch.tensor([16_000]), torch.tensor([44_100, 44_100])])
def test_lengths_tensor_may_equal_a_sample_rate(lengths, tagger, speech):
    waveform = speech[:60_000].expand(lengths.numel(), -1)
    assert_equal(tagger(waveform, lengths), tagger(waveform[:, : lengths.max()]))


@pytest.mark.parametrize("name", PRESETS)
def test_preset_accepts_short_and_silent_input(name, tiny, speech):
    model = build_preset(name, tiny, pooler="mean")
    for size in (0, 1, 160, 255, 256, 399, 400, 401, 560, 721, 1281, 6657, 8193):
        times = get_times(model(speech[5000 : 5000 + size]))
        assert (times <= size / 16_000 + 1e-6).all() and (size > 160 or not len(times))
    assert model(torch.zeros(2, 32_000)).counts.tolist() == [0, 0]


@pytest.mark.parametrize("name", PRESETS)
def test_saving_and_loading_gives_identical_units(name, tiny, speech, tmp_path):
    model = add_codebook(build_preset(name, tiny, pooler="mean"), speech)
    model.save_pretrained(tmp_path)
    assert_equal(Syllabifier.from_pretrained(tmp_path)(speech[:60_000]), model(speech[:60_000]), atol=0, rtol=0)


@pytest.mark.parametrize("name", ACCELERATOR_PRESETS)
def test_preset_matches_cpu_on_accelerator(name, tiny, speech, accelerator, tmp_path):
    model = add_codebook(build_preset(name, tiny, pooler="mean"), speech)
    waveform, lengths = pad_batch([speech, speech[:30_000]])
    expected = model(waveform, lengths)
    models = [model.to(accelerator)]
    if accelerator != simulated.DEVICE_TYPE:  # TorchScript cannot serialize simulated tensors
        export(model, tmp_path / "model.pt")
        models += [torch.jit.load(tmp_path / "model.pt", accelerator)] * 3  # it recompiles after two calls
    for moved in models:
        actual = moved(waveform.to(accelerator), lengths)
        assert actual.units.device.type == accelerator
        assert all(compute_agreement(get_times(actual, row), get_times(expected, row), 0.002) >= 0.95 for row in (0, 1))


@pytest.mark.parametrize(("name", "max_reads"), [("tagger", 2), ("units", 2), ("vg-hubert", 8), ("sylber", 8)])
def test_host_synchronizations_are_bounded(name, max_reads, tiny, speech, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)
    model = add_codebook(build_preset(name, tiny, pooler="mean"), speech)
    waveform, lengths = pad_batch([speech.repeat(2), speech[:30_000]], 0.0)
    with simulated.SimulatedDeviceMode(), torch.no_grad():
        model, waveform = model.to(simulated.DEVICE_TYPE), waveform.to(simulated.DEVICE_TYPE)
        with simulated.count_operations() as counts:
            model(waveform, lengths)
    assert 1 <= counts["reads"] <= max_reads


@pytest.mark.parametrize("rate", [8000, 22_050, 24_000, 48_000])
def test_sample_rate_argument_resamples(rate, tagger, speech):
    import soxr

    clips = [soxr.resample(clip.numpy(), 16_000, rate) for clip in (speech, speech[:90_000])]
    actual = tagger(*pad_batch(clips), sample_rate=rate)
    for row, clip in enumerate(clips):
        assert (
            compute_agreement(get_times(actual, row), get_times(tagger(soxr.resample(clip, rate, 16_000))), 0.02)
            >= 0.95
        )


def test_vowel_intervals_contain_nuclei(tagger, speech):
    out = tagger(speech)
    assert (torch.cat([out.start, out.vowel_start, out.nucleus, out.vowel_end, out.end]).diff(dim=0) >= 0).all()
    assert 0.3 < (out.vowel_end - out.vowel_start).sum() / out.durations.sum() < 0.55


class Loudness(nn.Module):
    def __init__(self, hop=400):
        super().__init__()
        self.hop = hop

    def forward(self, waveform, lengths):
        return Frames(
            waveform.unfold(1, self.hop, self.hop).abs().mean(2, True), lengths // self.hop, 16_000 / self.hop, 0.0
        )


def test_custom_stage_runs_and_round_trips(speech, tmp_path):
    model = Syllabifier(Loudness(320), PeakDetect())
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="pass its class"):
        Syllabifier.from_pretrained(tmp_path)
    assert model(speech).counts > 30
    assert_equal(Syllabifier.from_pretrained(tmp_path, stages=(Loudness,))(speech), model(speech))


def test_codebook_rejects_other_embedding_source(tiny, speech):
    model = add_codebook(build_preset("sylber", tiny, pooler="mean"), speech)
    for changes, difference in [
        ({"layer": 8, "pooler": "mean"}, "features.layer was 9 and is now 8"),
        ({"pooler": "max"}, "pooler was MeanPooler and is now MaxPooler"),
        ({"features": "mfcc"}, "features was SpeechEncoder and is now MFCC"),
    ]:
        with pytest.raises(InputError, match=difference):
            build_preset("sylber", tiny, **changes).replace(codebook=model.codebook)
    retrained = build_preset("sylber", tiny, pooler="mean")
    retrained.frontend.norm.bias += 1
    with pytest.raises(InputError, match="features.weights"):
        retrained.codebook = model.codebook
    assert retrained.codebook is None


class Parent(nn.Module):
    def __init__(self, syllabifier):
        super().__init__()
        self.syllabifier, self.head = syllabifier, nn.Linear(128, 1)

    def forward(self, waveform, lengths):
        out = self.syllabifier(waveform, lengths)
        return (self.head(out.embeddings)[..., 0] * out.durations)[out.mask].sum()


def test_syllabifier_stays_frozen_in_parent_module(speech):
    parent = Parent(Syllabifier.from_preset(pooler="mean")).train()
    batch = pad_batch([speech[:50_000], speech[:20_000]])
    expected = parent(*batch)
    expected.backward()
    assert parent.head.weight.grad.any() and parent.syllabifier.frontend.stem.weight.grad is None

    file = io.BytesIO()
    torch.save(parent.state_dict(), file)
    restored = Parent(Syllabifier.from_preset(pooler="mean")).train()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    recomputed = lambda *inputs: torch.utils.checkpoint.checkpoint(parent, *inputs, use_reentrant=False)  # noqa: E731
    for variant in (parent, copy.deepcopy(parent), restored, recomputed, torch.compile(parent, backend="aot_eager")):
        loss = variant(*batch)
        torch.testing.assert_close(loss, expected)
        loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(parent(*batch).float(), expected, rtol=0.05, atol=0.01)


@pytest.mark.parametrize(
    "factory",
    [
        lambda _: Syllabifier.from_preset(pooler="mean"),
        lambda _: Syllabifier.from_preset("theta", pooler="mean"),
        lambda _: Syllabifier(envelopes.Theta(), PeakDetect(), features=features.MFCC(), pooler=MeanPooler()),
        Syllabifier.from_pretrained,
    ],
    ids=["tagger", "theta", "custom", "large"],
)
def test_syllabifier_keeps_weights_in_transformers_parent(factory, tiny, speech, tmp_path):
    import transformers

    build_tiny_large_tagger(tiny).save_pretrained(tmp_path / "large")

    class ParentModel(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig
        has_syllabifier = True

        def __init__(self, config):
            super().__init__(config)
            self.linear = nn.Linear(2, 2)
            if self.has_syllabifier:
                self.syllabifier = factory(tmp_path / "large")
            self.post_init()

    class ParentWithoutSyllabifier(ParentModel):
        has_syllabifier = False

    expected, parent = factory(tmp_path / "large")(speech), ParentModel(transformers.PretrainedConfig())
    assert_equal(parent.syllabifier(speech), expected)
    ParentWithoutSyllabifier(parent.config).save_pretrained(tmp_path / "published")
    added = ParentModel.from_pretrained(tmp_path / "published").syllabifier
    assert_equal(added(speech), expected)
    assert not any(weight.requires_grad for weight in added.parameters())

    for weight in parent.syllabifier.parameters():  # weights trained inside the parent must also round-trip
        weight.mul_(1.02)
    parent.save_pretrained(tmp_path / "host")
    assert_equal(ParentModel.from_pretrained(tmp_path / "host").syllabifier(speech), parent.syllabifier(speech))


def test_spread_maps_syllable_values_to_frames(tagger, speech):
    batch = pad_batch([speech[:50_000], speech[:0], speech[:20_000]], 0.0)
    out, frames = tagger(*batch), features.LogMel()(*batch)
    numbers = out.spread(out.mask.cumsum(1), frames)
    times = torch.arange(frames.values.size(1)) / frames.rate + 0.01
    inside = (out.start[..., None] <= times) & (times < out.end[..., None])
    assert (numbers == (inside * out.mask.cumsum(1)[..., None]).sum(1)).all()
    assert out.spread(out.start[..., None], frames).shape == (3, len(times), 1)


def test_envelope_is_trainable():
    """The target is the envelope of 5 kHz bursts, which SBS initially subtracts; 500 Hz bursts are a distractor."""
    time = torch.arange(32_000) / 16_000
    target, distractor = (torch.sin(2 * torch.pi * rate * time).relu() for rate in (4, 2.7))
    waveform = 0.1 * (
        target * torch.sin(2 * torch.pi * 5000 * time) + distractor * torch.sin(2 * torch.pi * 500 * time)
    )
    envelope = envelopes.SBS().requires_grad_()
    optimizer = torch.optim.Adam(envelope.parameters(), 0.1)
    losses = []
    for _ in range(120):
        trace = envelope(*pad_batch([waveform])).values[0, :, 0]
        loss = (trace - target[128::160][: len(trace)]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 5 and envelope.weights[79] > 0


@pytest.mark.parametrize(
    "factory",
    [
        *(envelopes.RMS, envelopes.Intensity, envelopes.LowPass, envelopes.Hilbert, envelopes.SBS, envelopes.Theta),
        *(envelopes.Gammatone, envelopes.Periodicity, features.LogMel, features.MFCC),
        pytest.param(lambda: Syllabifier.from_preset().frontend, marks=pytest.mark.slow),
    ],
)
def test_frontend_supports_torch_export(factory, speech):
    stage, auto = factory(), torch.export.Dim.DYNAMIC
    example = pad_batch([speech[:30_000], speech[:20_000]], 0.0)
    exported = torch.export.export(stage, example, dynamic_shapes=({0: auto, 1: auto}, {0: auto})).module()
    other = pad_batch([speech[:20_001], speech[:47_777], speech[:9000]], 0.0)
    torch.testing.assert_close(exported(*other).values, stage(*other).values, atol=2e-3, rtol=1e-4)


def test_inference_keeps_global_state_and_lazy_imports():
    script = """
import sys, warnings, findsylls.cli
assert "torch" not in sys.modules
import torch
def get_state():
    return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
before = get_state()
findsylls.Syllabifier.from_preset(pooler="mean")(torch.zeros(16000))
assert get_state() == before
assert not {"lightning", "torchmetrics", "transformers", "matplotlib", "scipy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_pooling_does_not_drift_across_frame_rates():
    class Clock(nn.Module):
        def forward(self, waveform, lengths):
            return Frames(
                (torch.arange(waveform.size(1) // 320) / 50 + 0.0125)[None, :, None], lengths // 320, 50.0, 0.0125
            )

    time = torch.arange(600 * 16_000, dtype=torch.float64) / 16_000
    waveform = (torch.sin(2 * torch.pi * 2.1 * time) ** 2 * torch.sin(2 * torch.pi * 400 * time)).float()
    out = Syllabifier(envelopes.RMS(), PeakDetect(), pooler=MeanPooler(), features=Clock())(waveform)
    error = (out.embeddings[..., 0] - (out.start + out.end) / 2)[0] + 0.01  # a span's frames are rounded down
    assert out.counts > 2500 and error[1:-1].abs().max() < 0.0101 and error.mean().abs() < 0.001
