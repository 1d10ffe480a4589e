import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import UNVERIFIED_FAMILIES, build_preset, get_times, pad_batch
from tiny_checkpoints import LARGE, perturb_weights

from findsylls import InputError, Syllabifier, envelopes, segmenters
from findsylls.encoders import SpeechEncoder, TransformersEncoder
from findsylls.model.config import get_config
from findsylls.presets import PRESETS
from findsylls.presets.frontends import ENVELOPES, FEATURES
from findsylls.presets.recombine import CUES, POOLERS, SEGMENTERS, add_pooler
from findsylls.tensors.linear import Linear, convert_linear_layers


def standardize_clip(clip):
    return (clip - clip.mean()) / (clip.var(correction=0) + 1e-7).sqrt()


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def assert_equals_transformers(encoder, model, clips, normalized, tolerance):
    frames = encoder(*pad_batch(clips))
    for values, count, clip in zip(frames.values, frames.lengths, clips, strict=True):
        with torch.no_grad():
            out = model((standardize_clip(clip) if normalized else clip)[None], output_hidden_states=True)
        last = encoder.layer == model.config.num_hidden_layers
        assert (
            compute_relative_error(
                values[:count], (out.last_hidden_state if last else out.hidden_states[encoder.layer])[0]
            )
            < tolerance
        )


@pytest.mark.parametrize(
    ("name", "normalized"),
    [
        ("hubert", 0),
        ("wav2vec2", 1),
        ("wav2vec2-large", 0),
        ("wavlm", 0),
        ("zerosyl", 0),
        ("wavlm-fairseq", 1),
        ("sylber", 1),
    ],
)
def test_checkpoint_layout_matches_transformers(name, normalized, tiny, speech):
    path, model = tiny[name]
    clips = [speech[:50_001] + 0.01, speech[4000:20_000] / 50, speech[9000:9400]]
    assert_equals_transformers(SpeechEncoder.from_pretrained(path), model, clips, normalized, 2e-4)


@pytest.mark.slow
def test_pretrained_wav2vec2_matches_transformers_in_padded_batch(wav2vec2, speech):
    model = transformers.Wav2Vec2Model.from_pretrained(wav2vec2).eval()
    encoder = SpeechEncoder.from_pretrained(wav2vec2, layer=9)
    assert len(encoder.blocks) == 9 and (encoder.rate, encoder.offset) == (50, 0.0125)
    assert_equals_transformers(encoder, model, [speech[:48_000], speech[50_000:66_000]], True, 1e-3)


@pytest.mark.parametrize("name", ["vg-hubert", "vg-hubert-word"])
def test_vg_hubert_prepends_cls_token_before_encoder_norm(name, tiny, speech):
    path, model = tiny[name]
    clips = [speech[:30_000], speech[4000:20_000]]
    frames = SpeechEncoder.from_pretrained(path, layer=9, attention_layer=10)(*pad_batch(clips))
    for values, count, clip in zip(frames.values, frames.lengths, clips, strict=True):
        hidden = model.feature_projection(model.feature_extractor(clip[None]).mT)
        hidden = model.encoder.layer_norm(
            torch.cat([model.cls_token, hidden + model.encoder.pos_conv_embed(hidden)], 1)
        )
        for block in model.encoder.layers[:9]:
            hidden = block(hidden)
            hidden = hidden if torch.is_tensor(hidden) else hidden[0]
        attention_layer = model.encoder.layers[9].attention
        query, key = (
            projection(hidden[0]).view(-1, 2, 64) for projection in (attention_layer.q_proj, attention_layer.k_proj)
        )
        attention = (torch.einsum("qhd,khd->hqk", query, key) / 8).softmax(2)[:, 0, 1:]
        assert compute_relative_error(values[:count, :128], hidden[0, 1:]) < 2e-4
        assert compute_relative_error(values[:count, 128:], attention.T) < 2e-4


def test_sd_hubert_prepends_cls_token_after_encoder_norm(tiny, speech):
    path, model = tiny["sd-hubert"]
    hidden = model.feature_projection(model.feature_extractor(standardize_clip(speech[:30_000])[None]).mT)
    hidden = model.encoder.layer_norm(hidden + model.encoder.pos_conv_embed(hidden))
    states = [torch.cat([model.cls_token[None, None], hidden], 1)]
    for block in model.encoder.layers[:11]:
        out = block(states[-1])
        states.append(out if torch.is_tensor(out) else out[0])
    actual = build_preset("sd-hubert", tiny).frontend(*pad_batch([speech[:30_000]])).values
    assert compute_relative_error(actual, torch.cat([states[9], states[11]], 2)[:, 1:]) < 2e-4
    with pytest.raises(InputError, match="sdhubert_base.pt"):
        Syllabifier.from_preset("sd-hubert")


def test_s5_hubert_reads_block_8_of_raw_audio(tiny, speech):
    encoder = build_preset("s5-hubert", tiny).frontend
    assert encoder.layer == 8
    assert_equals_transformers(encoder, tiny["hubert"][1], [speech[:20_000]], False, 2e-4)


def test_whisper_equals_transformers(tiny, speech):
    path, model = tiny["whisper"]
    audio = torch.nn.functional.pad(speech, [1000, 480_000])[:480_000]
    features = transformers.WhisperFeatureExtractor()(audio.numpy(), sampling_rate=16_000, return_tensors="pt")
    out = model.model.encoder(features.input_features, output_hidden_states=True)
    actual = TransformersEncoder.from_pretrained(path, (1, 3), normalize=False, window=30.0)(*pad_batch([audio]))
    assert compute_relative_error(actual.values, torch.cat([out.hidden_states[1], out.last_hidden_state], 2)) < 2e-4


def test_whisper_loads_from_directory_shards_or_module(tiny, speech, tmp_path):
    path, model = tiny["whisper"]
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    first, *others = (
        TransformersEncoder.from_pretrained(source, 2) for source in (path, tmp_path, model, model.model.encoder)
    )
    assert len(first.network.blocks.layers) == 2 and len(model.model.encoder.layers) == 3
    for other in others:
        torch.testing.assert_close(other(*pad_batch([speech])).values, first(*pad_batch([speech])).values)
    assert (
        compute_relative_error(first(*pad_batch([speech / 100 + 0.01])).values, first(*pad_batch([speech])).values)
        < 1e-3
    )


@pytest.mark.parametrize("kind", ["Data2VecAudio", "Wav2Vec2Conformer", "Wav2Vec2Bert", "sharded HuBERT", "MMS"])
def test_other_transformers_models_are_padding_invariant(kind, tiny, speech, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 3}
    extractor = (
        transformers.SeamlessM4TFeatureExtractor()
        if kind == "Wav2Vec2Bert"
        else transformers.Wav2Vec2FeatureExtractor()
    )
    if kind == "sharded HuBERT":
        model = tiny["hubert"][1]
    elif kind == "MMS":
        sizes |= {"conv_dim": [8] * 7, "adapter_attn_dim": 4} | LARGE
        model = perturb_weights(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)))
    else:
        sizes |= {} if kind == "Wav2Vec2Bert" else {"conv_dim": [8] * 7}
        model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)).eval()
    model.save_pretrained(tmp_path / "source", max_shard_size="200KB" if kind == "sharded HuBERT" else "1GB")
    extractor.save_pretrained(tmp_path / "source")
    syllabifier = Syllabifier.from_preset(features=tmp_path / "source", layer=2)
    clips = [speech[:30_000], speech[9000:21_111], speech[9000:21_271]]  # odd and even counts of mel frames
    frames = syllabifier.features(*pad_batch(clips))
    assert isinstance(syllabifier.features, TransformersEncoder) and frames.rate == 50
    for values, count, clip in zip(frames.values, frames.lengths, clips, strict=True):
        inputs = extractor(clip.numpy(), sampling_rate=16_000, return_tensors="pt")
        with torch.no_grad():
            assert (
                compute_relative_error(values[:count], model(**inputs, output_hidden_states=True).hidden_states[2][0])
                < 1e-4
            )
    syllabifier.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(Syllabifier.from_pretrained(tmp_path / "saved")(clips[0]), syllabifier(clips[0]))
    assert syllabifier(speech[:0]).counts == 0


def test_checkpoint_ignores_unrelated_files_in_directory(tiny, tmp_path):
    shutil.copytree(tiny["hubert"][0], tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny["sylber"][0], tmp_path)
    for source in (tmp_path, tmp_path / "sylber.ckpt"):
        assert get_config(Syllabifier.from_preset("sylber", encoder=source)) == get_config(build_preset("sylber", tiny))


def test_normalize_flag_is_read_from_processor_config(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny["hubert"][0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").write_text(json.dumps({"feature_extractor": {"do_normalize": True}}))
    assert SpeechEncoder.from_pretrained(tmp_path).normalize

    def download_with_timeout(_, name, **__):
        if "processor" in name:
            raise TimeoutError
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_with_timeout)
    with pytest.raises(InputError, match="preprocessor_config.json could not be downloaded"):
        SpeechEncoder.from_pretrained("someone/model")


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("sylber", {"segmenter": "greedy-cosine"}),
        ("vg-hubert", {"segmenter": "mincut"}),
        ("zerosyl", {"cue": "norm"}),
        ("paper-vg-hubert-cls", {"cue": "cls", "segmenter": "prominence"}),
        ("paper-sbs", {"segmenter": "peaks"}),
    ],
)
def test_passing_default_stage_keeps_preset_config(name, stages, tiny):
    assert get_config(build_preset(name, tiny, **stages)) == get_config(build_preset(name, tiny))


def test_pooler_reads_mfcc_for_envelope_subclass(speech):
    class CustomSBS(envelopes.SBS):
        pass

    assert add_pooler(Syllabifier(CustomSBS(), segmenters.PeakDetect()), "mean")(speech).embeddings.size(2) == 13


def test_two_layers_share_one_forward_pass(tiny, speech):
    model = build_preset("zerosyl", tiny, pooler="mean")
    calls = []
    model.frontend.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    actual = model(speech[:40_000])
    assert calls == [1] and len(model.frontend.blocks) == 22
    without_pooler = build_preset("zerosyl", tiny)
    assert len(without_pooler.frontend.blocks) == 13
    deep = SpeechEncoder.from_pretrained(tiny["zerosyl"][0], 22, normalize=True, margin=40)
    torch.testing.assert_close(
        actual.embeddings, without_pooler.replace(features=deep, pooler=model.pooler)(speech[:40_000]).embeddings
    )


@pytest.mark.parametrize("samples", [19_279, 19_280, 19_281, 19_600, 35_600, 60_000])
def test_windowing_preserves_frame_positions(samples, tiny, speech):
    encoder = SpeechEncoder.from_pretrained(tiny["hubert"][0], 1, window=1.2)  # 60 frames, then 50 more each time
    frames = encoder(*pad_batch([speech[:samples]]))
    count = 1 + (samples - 400) // 320
    assert frames.values.size(1) == frames.lengths == count
    first = max(0, -(-(count - 60) // 50)) * 50
    last_window = encoder(*pad_batch([speech[320 * first : min(samples, 320 * first + 19_280)]])).values
    torch.testing.assert_close(frames.values[:, first + 5 :], last_window[:, 5:], atol=1e-4, rtol=0)


def test_frozen_encoder_stays_in_eval_mode(tiny):
    model = build_preset("sylber", tiny)
    assert not torch.nn.Sequential(model).train()[0].frontend.training
    assert model.requires_grad_().train().frontend.training


def test_half_precision_is_close(tiny, speech):
    full, half = (SpeechEncoder.from_pretrained(tiny["hubert"][0], precision=name) for name in ("float32", "bfloat16"))
    assert (
        0
        < compute_relative_error(half(*pad_batch([speech[:30_000]])).values, full(*pad_batch([speech[:30_000]])).values)
        < 0.1
    )


@pytest.mark.parametrize(
    "name", ["encoder.layers.3.attention.k_proj.bias", "feature_extractor.conv_layers.0.layer_norm.weight"]
)
def test_missing_tensor_raises_error(name, tiny, tmp_path):
    tensors = safetensors.torch.load_file(tiny["hubert"][0] / "model.safetensors")
    del tensors[name]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((tiny["hubert"][0] / "config.json").read_bytes())
    with pytest.raises(InputError, match=f"model.safetensors.*lacks the tensor.*{name.rsplit('.', 2)[1]}"):
        SpeechEncoder.from_pretrained(tmp_path)


def test_pickled_objects_are_rejected_without_execution(tmp_path):
    class UnpicklingProbe:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": UnpicklingProbe()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="unpickling"):
        SpeechEncoder.from_pretrained(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_download_error_suggests_local_path(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(InputError, match="cheoljun95/sylber.*sylber.ckpt.*local path"):
        Syllabifier.from_preset("sylber")


def test_presets_command_marks_weights_that_were_never_run(cli):
    rows = {line.split()[0]: line for line in cli("presets")[1].splitlines() if line.strip()}
    for name in PRESETS:
        assert ("never run" in rows[name]) == any(family in name for family in UNVERIFIED_FAMILIES), name


def test_sylber_thresholds_apply_only_to_sylber_checkpoint(tiny):
    assert build_preset("sylber", tiny).segmenter.norm_threshold == 2.6
    other = Syllabifier.from_preset("sylber", encoder=tiny["hubert"][0])
    assert other.segmenter.norm_threshold == 0 and type(other.cue).__name__ == "Standardize"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"encoder": "mfcc", "cue": "cls"}, "CLS token"),
        ({"encoder": "hubert", "segmenter": "cls-threshold"}, "CLS token"),
        ({"encoder": "hubert", "layer": 11}, "layers are 1 to 10"),
        ({"encoder": "hubert", "layer": 0}, "layers are 1 to 10"),
        ({"encoder": "sbs", "segmenter": "mincut"}, "one-channel envelope"),
        ({"encoder": "mfcc", "cue": "ssm", "segmenter": "mincut"}, "cannot follow the cue"),
        ({"encoder": "mfcc", "layer": 3}, "no layer"),
        ({"name": "sbs", "layer": 3}, "no effect"),
        ({"name": "tagger", "encoder": "mfcc"}, "no encoder to replace"),
        ({"segmenter": "mincut"}, "needs an encoder"),
        ({"name": "nope"}, "choose from tagger"),
        ({"pooler": "nope"}, "choose from mean"),
    ],
)
def test_invalid_stage_combination_raises_error(changes, reason, tiny):
    if changes.get("encoder") in tiny:
        changes = changes | {"encoder": tiny[changes["encoder"]][0]}
    with pytest.raises(InputError, match=reason):
        Syllabifier.from_preset(**changes)


COMBINATIONS = [
    *({"encoder": name} for name in ENVELOPES | FEATURES),
    *({"encoder": "vg-hubert", "cue": name} for name in CUES),
    *({"encoder": "vg-hubert", "segmenter": name} for name in SEGMENTERS),
    *({"pooler": name} for name in POOLERS),
    {"name": "sbs", "features": "vg-hubert", "layer": 3},
]


@pytest.mark.parametrize("changes", COMBINATIONS, ids=str)
def test_stages_recombine(changes, tiny, speech):
    changes = {"pooler": "mean"} | {key: tiny[value][0] if value in tiny else value for key, value in changes.items()}
    actual = Syllabifier.from_preset(**changes)(*pad_batch([speech[:40_000], torch.zeros(20_000), speech[:160]]))
    times = get_times(actual)
    assert actual.counts[0] > 0 and actual.counts[1:].tolist() == [0, 0]
    assert (np.diff(times.ravel()) >= 0).all() and times.max() <= 2.5
    assert actual.embeddings.size(2) in (13, 80, 128, 384) and actual.embeddings[actual.mask].any(1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sylber", "vg-hubert", "zerosyl", "s5-hubert"])
def test_published_weights_give_plausible_syllable_count(name, speech, tagger):
    try:
        model = Syllabifier.from_preset(name)
    except InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    assert 0.7 < model(speech).counts / tagger(speech).counts < 1.4


@pytest.mark.parametrize("bias", [True, False])
def test_linear_convolution_path_matches_matmul(bias, monkeypatch):
    monkeypatch.setattr(Linear, "has_avx512", True)
    layer, rows = torch.nn.Linear(300, 200, bias), torch.randn(200, 3, 300, requires_grad=True).transpose(0, 1)
    expected = layer(rows)
    with torch.profiler.profile() as profile:
        actual = convert_linear_layers(layer)(rows)
    assert "aten::conv2d" in {event.name for event in profile.events()}
    for values in (actual, torch.jit.script(layer)(rows)):
        assert compute_relative_error(values.detach(), expected.detach()) < 1e-5
    gradients = (torch.autograd.grad(values.square().sum(), layer.weight)[0] for values in (actual, expected))
    assert compute_relative_error(*gradients) < 1e-5
