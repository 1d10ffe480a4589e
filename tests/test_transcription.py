"""IPA letters, the transcriber's decoding, and the transcriptions of units."""

import json

import numpy as np
import pytest
import torch
from helpers import make_frames

from findsylls import InputError, Syllabifier, Syllables
from findsylls.codebook import TranscribedCodebook
from findsylls.ipa import ARPABET_TO_IPA, normalize_ipa
from findsylls.poolers import MeanPooler
from findsylls.tagger import CTCTranscriber


@pytest.mark.parametrize(
    ("text", "expected"),
    [("ˈβaːʝʌ", "bajə"), ("t͡ʃʰẽ", "tʃe"), ("tsː a a", "tsa"), ("ç", "x"), ("c\u0327", "x"), ("g", "ɡ"), ("ˈ5", "")],
)
def test_normalize_ipa(text, expected):
    assert normalize_ipa(text) == expected


def test_arpabet_maps_to_normalized_ipa():
    assert [ARPABET_TO_IPA[phone] for phone in ("ah", "er", "r", "ey", "ow")] == ["ə", "ɚ", "ɹ", "eɪ", "oʊ"]
    assert all(normalize_ipa(letters) == letters for letters in ARPABET_TO_IPA.values())


def transcribe_frames(frame_classes, spans):
    """One character of `frame_classes` is a frame of 20 ms; `-` is the blank, and upper case is more probable."""
    transcriber = CTCTranscriber(5, vowels="ai", consonants="pt").requires_grad_(False)
    transcriber.linear.weight.copy_(torch.eye(5))
    transcriber.linear.bias.copy_(torch.tensor([0, 0, 0.1, 0, 0]))
    values = np.array([np.eye(5)["-aipt".index(letter.lower())] * (4 + letter.isupper()) for letter in frame_classes])
    start, end = torch.tensor([spans]).unbind(2)
    syllables = Syllables(start, (start + end) / 2, end, torch.tensor([len(spans)]))
    return syllables._replace(letters=transcriber(make_frames([values]), syllables)).ipa[0]


def test_run_across_boundary_is_assigned_by_its_peak():
    assert transcribe_frames("p-a-tT-i--", [(0.0, 0.09), (0.09, 0.18)]) == ["pa", "ti"]
    assert transcribe_frames("p-a-Tt-i--", [(0.0, 0.09), (0.09, 0.18)]) == ["pat", "i"]


def test_letters_in_a_pause_count_only_within_the_margin():
    assert transcribe_frames("t---p-a-a-t---p", [(0.11, 0.17)]) == ["pat"]


def test_missing_vowel_is_replaced_by_most_probable_vowel():
    assert transcribe_frames("p-t", [(0.0, 0.05)]) == ["pit"]


@pytest.fixture
def model(tagger):
    codebook = TranscribedCodebook(3, tagger.frontend.channels, max_letters=2)
    codebook.letters.copy_(torch.tensor([[ord("p"), ord("a")], [ord("ə"), 0], [ord("ʃ"), ord("i")]]))
    return tagger.replace(pooler=MeanPooler(), codebook=codebook, transcriber=CTCTranscriber(tagger.frontend.channels))


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_decode_units(model, convert):
    assert model.decode_units(convert([2, 0, 1, 0])) == ["ʃi", "pa", "ə", "pa"]
    assert model.decode_units(convert([])) == []


@pytest.mark.parametrize(
    ("ids", "message"), [([3], "contains 3"), ([-1], "contains -1"), ([[0]], "one-dim"), ([0.5], "integers")]
)
def test_decode_units_refuses_invalid_ids(model, ids, message):
    with pytest.raises(InputError, match=message):
        model.decode_units(ids)


def test_decode_units_needs_a_transcribed_codebook(tagger):
    with pytest.raises(InputError, match="TranscribedCodebook"):
        tagger.decode_units([0])


@pytest.mark.parametrize("format_version", [2, 3])
def test_transcriptions_survive_saving(format_version, model, speech, tmp_path):
    model.save_pretrained(tmp_path)
    if format_version == 2:
        config = json.loads((tmp_path / "config.json").read_bytes())
        config["model"]["cue"]["vowels"] = False
        (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    loaded = Syllabifier.from_pretrained(tmp_path)
    output = loaded(speech)
    assert output.ipa == model(speech).ipa and len(output.ipa[0]) == output.counts > 0
    assert loaded.decode_units([1]) == ["ə"]
