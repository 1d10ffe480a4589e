"""Letter error rate: reference transcriptions, the evaluation report, the metric and the plot's labels."""

import json
import math

import numpy as np
import pytest
import soundfile
import torch
from helpers import make_consecutive_intervals, write_textgrid
from torchmetrics import MetricCollection

from findsylls import InputError, Syllables, evaluate
from findsylls.codebook import TranscribedCodebook
from findsylls.evaluation.letter_errors import transcribe_references
from findsylls.evaluation.matching import ScoringOptions
from findsylls.evaluation.metrics import LetterErrorRate
from findsylls.evaluation.references import Reference, read_reference
from findsylls.io.tiers import Interval
from findsylls.plot import plot
from findsylls.poolers import MeanPooler
from findsylls.tagger import CTCTranscriber


def make_reference(syllables="", phones=""):
    """Labels are separated by `|`."""
    syllables, phones = (
        [Interval(*entry) for entry in make_consecutive_intervals(filter(None, labels.split("|")))]
        for labels in (syllables, phones)
    )
    return Reference(0.0, 10.0, syllables, phones=phones)


@pytest.mark.parametrize(
    ("syllables", "phones", "expected"),
    [
        ("CH ER1 CH|B EH1 L|L AH0", "", "tʃɚtʃbɛlə"),
        ("ae tcl t|s epi m ax-h", "", "ætsmə"),
        ("ˈʧaː|βʌ̃|ma55", "", "tʃabəma"),
        ("\\sha|t\\ic", "", "ʃatɪ"),
        ("p a|t a", "", "pata"),
        ("ca|sa", "k|a|s|a", "kasa"),
        ("1|2", "HH_B|AY1_E", "haɪ"),
    ],
)
def test_ipa_and_arpabet_references_are_transcribed(syllables, phones, expected):
    assert transcribe_references([make_reference(syllables, phones)]) == [expected]


@pytest.mark.parametrize(
    ("syllables", "phones"),
    [
        pytest.param("", "", id="blank"),
        pytest.param("1|2|3", "", id="numbers"),
        pytest.param("pa|ta|ta", "", id="spelling"),
        pytest.param("mə|nim|ɔ", "", id="spelling with IPA letters"),
        pytest.param("was|sind", "v|a|s|z|I|n|t", id="SAMPA"),
        pytest.param("ni3|hao3", "n|i3|h|ao3", id="pinyin"),
        pytest.param("", "zh|ong|g|uo", id="toneless pinyin"),
        pytest.param("", "c|i|t|y", id="graphemes"),
        pytest.param("", "a|ɪ|ʊ", id="only vowels"),
        pytest.param("ʃ a|tS ɪ", "", id="IPA with a SAMPA label"),
        pytest.param("HH AY|B AY|S T OW|ZZZ", "", id="ARPAbet with an unknown label"),
    ],
)
def test_other_references_give_a_reason(syllables, phones):
    (outcome,) = transcribe_references([make_reference(syllables, phones)])
    assert isinstance(outcome, InputError) and "labels" in str(outcome)


def test_alphabet_is_detected_from_all_references():
    assert transcribe_references([make_reference("pa|ta"), make_reference("ʃi|ɾo")]) == ["pata", "ʃiɾo"]


def write_predictions(path, **labels_by_file):
    rows = [
        f"{name}.wav,{start},{end},{label}"
        for name, labels in labels_by_file.items()
        for start, end, label in make_consecutive_intervals(labels)
    ]
    path.write_text("\n".join(["file,start,end,ipa", *rows]), encoding="utf-8")
    return path


def test_rates_are_pooled_over_transcribed_sets(cli, tmp_path):
    for name, labels in {"en/a": ["HH AH", "L OW"], "es/b": ["p e", "ɾ o"], "de/c": ["Stra", "ße"]}.items():
        write_textgrid(tmp_path / f"{name}.TextGrid", syllables=make_consecutive_intervals(labels))
    table = write_predictions(tmp_path / "p.csv", a=["hɛl", "ˈloʊ"], b=["be", "", "ɾos"], c=["ʃtɹa", "sə"])
    status, output, messages = cli("evaluate", tmp_path, "--predictions", table, "--json")
    report = json.loads(output)
    rates = {name: scores["letter_error_rate"] for name, scores in report["sets"].items()}
    assert status == 0 and rates == {"de": None, "en": 1 / 5, "es": 2 / 4}
    assert (report["letter_error_rate"], report["mean_of_sets"]["letter_error_rate"]) == pytest.approx((3 / 9, 0.35))
    assert [entry["file"] for entry in report["untranscribed"]] == [str(tmp_path / "de" / "c.TextGrid")]
    assert "no letter error rate for 1 of 1 files: labels such as 'Stra'" in messages
    assert "unit_letter_error_rate" not in report
    header, *rows = cli("evaluate", tmp_path, "--predictions", table)[1].splitlines()[1:7]
    assert header.endswith("LER") and [row.split()[-1] for row in rows[1:]] == ["20.0", "50.0", "33.3", "35.0"]


def test_only_annotated_syllables_count(tmp_path):
    syllables = make_consecutive_intervals(["ʃi", "spn", "ɾo"])
    write_textgrid(tmp_path / "a.TextGrid", end=0.4, syllables=syllables)
    table = write_predictions(tmp_path / "p.csv", a=["ʃi", "mam", "ɾo", "tut"])
    assert evaluate(tmp_path, predictions=table).to_dict()["letter_error_rate"] == 0
    shifted = evaluate(tmp_path, predictions=table, scoring_options=ScoringOptions(shift=0.1))
    assert shifted.to_dict()["letter_error_rate"] == 1  # "mam" for "ʃiɾo"


def test_recording_without_predictions_has_only_deletions(tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", syllables=make_consecutive_intervals(["ʃi"]))
    (tmp_path / "p.csv").write_text("file,start,end,ipa\na.wav,,,\n")
    assert evaluate(tmp_path, predictions=tmp_path / "p.csv").to_dict()["letter_error_rate"] == 1


def test_predictions_in_another_alphabet_have_no_rate(tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", syllables=make_consecutive_intervals(["ʃi"]))
    report = evaluate(tmp_path, predictions=write_predictions(tmp_path / "p.csv", a=["SH IY"]))
    assert report.to_dict()["letter_error_rate"] is None
    assert "predicted labels such as 'SH IY' are not IPA" in report.warnings[-1]


@pytest.fixture
def transcribing_model(tagger):
    codebook = TranscribedCodebook(3, tagger.frontend.channels, max_letters=2)
    codebook.centroids.copy_(torch.nn.functional.normalize(torch.randn_like(codebook.centroids)))
    codebook.letters.copy_(torch.tensor([[ord("p"), ord("a")], [ord("ɾ"), ord("ə")], [ord("ʃ"), ord("i")]]))
    return tagger.replace(pooler=MeanPooler(), codebook=codebook, transcriber=CTCTranscriber(tagger.frontend.channels))


def test_evaluate_and_the_metric_score_transcriptions_and_units(transcribing_model, tagger, speech, tmp_path):
    soundfile.write(tmp_path / "a.wav", speech[:48_000], 16_000, subtype="FLOAT")
    output = transcribing_model(speech[:48_000])
    labels = transcribing_model.decode_units(output.units[0])
    syllables = list(zip(output.start[0].tolist(), output.end[0].tolist(), ["ʒu", *labels[1:]], strict=True))
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", syllables=syllables))
    with_ipa, without_ipa = evaluate(tmp_path, [transcribing_model, tagger]).to_dict()["systems"]
    assert with_ipa["unit_letter_error_rate"] == pytest.approx(1 / len(labels))
    assert with_ipa["letter_error_rate"] > 0.5 and "letter_error_rate" not in without_ipa  # an untrained transcriber

    metrics = MetricCollection(
        {
            "letter_error_rate": LetterErrorRate(),
            "unit_letter_error_rate": LetterErrorRate(transcribing_model.decode_units),
        }
    )
    for name, value in metrics(output, [reference]).items():
        assert value.item() == pytest.approx(with_ipa[name])


def test_metric_skips_untranscribed_references():
    times, letters = torch.full((2, 1), 0.15), torch.tensor([[[ord("ʃ"), ord("a")]]] * 2)
    predictions = Syllables(times, times, times, torch.tensor([1, 1]), letters=letters)
    with pytest.warns(UserWarning, match="neither IPA nor ARPAbet"):
        assert LetterErrorRate()(predictions, [make_reference("ʃi"), make_reference("she")]) == 0.5
        assert math.isnan(LetterErrorRate()(predictions, [make_reference("she")] * 2))
    with pytest.raises(ValueError, match="needs a transcriber"):
        LetterErrorRate()(predictions._replace(letters=None), [make_reference("ʃi")] * 2)


def test_plot_labels_predictions_with_ipa(transcribing_model, speech):
    figure = plot(transcribing_model, speech[:24_000])
    (axis,) = (axis for axis in figure.axes if axis.get_ylabel() == "predicted")
    expected = transcribing_model(speech[:24_000]).ipa[0]
    assert len(expected) > 2
    np.testing.assert_array_equal([text.get_text() for text in axis.texts], expected)
