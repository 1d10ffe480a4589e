"""Tier kinds, labels, speakers and overlaps, and the equality of measures from a model and from a tier."""

import shutil

import numpy as np
import pytest
import soundfile
from conftest import SAMPLE
from helpers import make_consecutive_intervals, read_rows, write_textgrid

from findsylls import InputError, evaluate, rates, syllabify
from findsylls.annotations.labels import LabelType, TierKind, classify_label
from findsylls.annotations.tier_kinds import detect_tier_kinds
from findsylls.annotations.tier_selection import get_speech_intervals
from findsylls.annotations.within import constrain_to_words
from findsylls.evaluation.references import AnnotationOptions
from findsylls.io.annotation import read_tiers
from findsylls.io.results import Result
from findsylls.io.tiers import Interval, Tier

EVENTS = ["{LG}", "&=laughs", "(.)", "(0.5)", "((laughs))", "<IVER>", "<VOCNOISE>", "[noise]", "sp"]


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(SAMPLE, tmp_path / "a.flac")


def measure_tier(path, name="*syllables", **options):
    return rates(path, annotation_options=AnnotationOptions(syllable_tier=name), **options).to_pandas()


def make_tier(name, labels, seconds):
    intervals = [Interval(*entry) for entry in make_consecutive_intervals(labels.split("|"), seconds)]
    return Tier(name, False, 0.0, 100.0, intervals)


@pytest.mark.parametrize(
    ("kind", "speech", "non_speech"),
    [
        ("words", "noise|silent|laugh|(be)cause|<LAUGH-yes>|&-um|7", "[cough]|(laughs)|*sigh*|...|sil"),
        ("utterances", "a noise|((laughs)) yes|*", "silent|noise|&=laughs .|((coughs)) (.)"),
        ("syllables", "[ba]|noise 1/1|-|{", "{LG}|<breath>|(.)|noise"),
        ("phones", "{|@|?|&|_d", "{NS}|lg|VOCNOISE|<p:>"),
    ],
)
def test_label_type_depends_on_tier_kind(kind, speech, non_speech):
    for labels, expected in ((speech, LabelType.SPEECH), (non_speech, LabelType.NON_SPEECH)):
        actual = {label: classify_label(label, TierKind(kind)) for label in labels.split("|")}
        assert actual == dict.fromkeys(actual, expected)


def test_words_get_syllables_and_events_get_none(cli, recording, tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", words=make_consecutive_intervals(["noise", *EVENTS, "silent"], 0.4))
    status, _, err = cli("segment", recording, "--within", "words", "--out", "a.csv")
    assert status == 0 and {row["label"].split()[0] for row in read_rows(tmp_path / "a.csv")} == {"noise", "silent"}
    assert "tiers read as words" in err and all(repr(label) in err for label in EVENTS)


@pytest.mark.parametrize(
    ("name", "files", "seconds", "expected"),
    [
        ("x", ["A|B|A"], 2.0, "turns"),
        ("x", ["A|B|A"], 0.4, "turns"),
        ("x", ["FEM|KCHI|FEM|MAL"], 0.6, "turns"),
        ("x", ["Ana|Bo", "Ana|Bo|Ana", "Bo"], 2.0, "turns"),
        ("x", ["SPEAKER_00|SPEAKER_01"], 2.0, "turns"),
        ("turns", ["Ana|Bo"], 2.0, "turns"),
        ("turns", ["mother|child|mother"], 2.0, "turns"),
        ("Speakers", ["ana"], 2.0, "turns"),
        ("Speaker 1", ["so it goes|yes|I see, then|yes"], 2.0, "utterances"),
        ("MOT", ["look at that|a dog"], 2.0, "utterances"),
        ("Bo - turns", ["Yes|No|Yes"], 2.0, "utterances"),
        ("utterances", ["Heed|Hid|Heed"], 1.0, "utterances"),
        ("silences", ["silent|sounding|silent|sounding"], 0.5, "utterances"),
        ("x", ["the|cat|saw|the|dog", "yes|yes"], 0.3, "words"),
        ("x", ["THE|CAT|SAW|THE|BIG|DOG"], 0.3, "words"),
    ],
)
def test_tier_kind_is_detected_once_for_all_files(name, files, seconds, expected):
    tiers = [[make_tier(name, labels, seconds)] for labels in files]
    assert detect_tier_kinds(tiers) == {name: expected}
    assert detect_tier_kinds(tiers, TierKind.WORDS) == {name: "words"}


def test_each_label_of_turn_tier_is_a_speaker(cli, recording, tmp_path):
    shutil.copy(recording, "b.flac")
    write_textgrid(tmp_path / "a.TextGrid", who=make_consecutive_intervals("ABA", 2.0))
    write_textgrid(tmp_path / "b.TextGrid", who=make_consecutive_intervals(["c1", "c2"], 2.0))
    for options, expected in (((), ["A", "B", "c1", "c2"]), (("--tier-kind", "utterances"), ["who", "who"])):
        status, _, err = cli("rate", ".", "--tier", "who", "--by-speaker", *options, "--out", "rates.csv")
        assert status == 0 and [row["speaker"] for row in read_rows(tmp_path / "rates.csv")] == expected
        assert err.count("tiers read as") == 1
    assert [result.speaker for result in syllabify(recording, within="who")] == ["A", "B"]


def test_numbered_speakers_with_one_turn_each_are_separate(recording, tagger, tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", turns=[(0.1, 6.0, "S1"), (6.0, 12.0, "S2")])
    assert list(rates(recording, tagger, tier="turns", by_speaker=True).to_pandas()["speaker"]) == ["S1", "S2"]


def test_overlapped_syllables_and_time_count_for_neither_turn(cli, recording, tagger, tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", 13.0, Ana=[(0.0, 7.0, "so it goes")], Bo=[(5.0, 13.0, "and so on")])
    (result,) = syllabify(recording, tagger)
    expected = [(result.times[:, 1] < 5).sum(), (result.times[:, 1] >= 7).sum()]
    table = rates(recording, tagger, tier="*", by_speaker=True).to_pandas()
    assert table.syllables.tolist() == expected and table.overlap_time.tolist() == [2.0, 2.0]
    assert table.speech_rate.tolist() == pytest.approx(np.divide(expected, [5, 6]), abs=1e-4)
    assert "speakers overlap for 2.00 s" in cli("segment", recording, "--within", "*")[2]


def test_overlapping_words_share_no_detected_syllable(recording, tagger, tmp_path):
    tiers = {"Ana - words": [(0.0, 13.0, "long")], "Bo - words": [(3.0, 4.0, "mm")]}
    write_textgrid(tmp_path / "a.TextGrid", **tiers)
    first, second = syllabify(recording, tagger, within="*")
    assert len(first.times) == len(next(iter(syllabify(recording, tagger))).times)
    assert second.confidence.tolist() == [0]


def test_annotated_syllables_in_overlap_count_for_their_own_speaker(tmp_path):
    tiers = {"A - syllables": make_consecutive_intervals("abcdef"), "B - syllables": [(0.3, 0.5, "mm")]}
    table = measure_tier(write_textgrid(tmp_path / "a.TextGrid", **tiers))
    assert table[["syllables", "overlap_time"]].values.tolist() == [[6, 0.2], [1, 0.2]]


def test_nested_utterance_does_not_cut_off_the_outer_one(recording, tagger, tmp_path):
    path = write_textgrid(tmp_path / "a.TextGrid", utterances=[(0.0, 1.25, "so"), (2.0, 3.0, "it goes")])
    path.write_text(path.read_text().replace("xmax = 1.25", "xmax = 13"))
    (actual,), (expected,) = syllabify(recording, tagger, within="utterances"), syllabify(recording, tagger)
    assert len(actual.times) == len(expected.times)


def test_every_nucleus_in_a_word_is_kept():
    random = np.random.default_rng(0)
    for _ in range(200):
        times = np.cumsum(random.uniform(0.005, 0.1, 36)).round(4).reshape(-1, 3)
        edges = np.sort(random.uniform(0, times[-1, 2], 6))
        words = [Interval(start, end, "w") for start, end in zip(edges, edges[1:], strict=False)]
        actual = constrain_to_words(Result("a", 9.0, times, random.random(12), vowels=times[:, ::2]), words).times
        assert {time for time in times[:, 1] if edges[0] < time < edges[-1]} <= set(actual[:, 1])
        assert (actual[1:, 0] == actual[:-1, 2]).all() and (actual[:, 2] > actual[:, 0]).all()


@pytest.mark.parametrize("elan", [False, True])
def test_long_pause_is_measured_in_syllable_tier(elan, speech, tagger, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.r_[speech, np.zeros(160_000), speech, np.zeros(120_000)], 16_000)
    syllabify(tmp_path, tagger).save(tmp_path, elan)
    expected, actual = rates(tmp_path, tagger).to_pandas(), measure_tier(tmp_path)
    assert expected.pause_time[0] > 10 and actual.columns.equals(expected.columns)
    np.testing.assert_allclose(actual.iloc[:, 1:], expected.iloc[:, 1:], rtol=5e-3)


def make_random_tiers(random, layout, duration):
    """Up to three speakers, with pauses of up to 8 s, overlaps and non-speech labels."""
    names, tiers = ["Ana", "Bo", "Cy"][: random.integers(1, 4)], {}
    if layout == "speakers":
        edges = np.sort(random.uniform(0, duration, 16)).round(3).reshape(-1, 2).tolist()
        return {layout: [(start, end, names[index % len(names)]) for index, (start, end) in enumerate(edges)]}
    for name in names:
        intervals, end = [], 0.0
        while (start := round(end + random.choice([0, 0.1, 0.5, 8], p=[0.6, 0.2, 0.15, 0.05]), 3)) < duration - 3:
            end = round(start + random.uniform(0.1, 0.6) * (1 if layout == "words" else 4), 3)
            intervals.append((start, end, str(random.choice(["noise", "so", "yes", "it", "{LG}", "<IVER>"]))))
        tiers[f"{name} - {layout}"] = intervals
    return tiers


@pytest.mark.parametrize("layout", ["words", "utterances", "speakers"])
@pytest.mark.parametrize("seed", range(4))
def test_model_and_its_saved_tiers_give_equal_measures(layout, seed, speech, tagger, tmp_path):
    waveform = np.r_[speech[:96_000], np.zeros(128_000), speech[96_000:192_000]]
    soundfile.write(tmp_path / "a.wav", waveform, 16_000)
    write_textgrid(tmp_path / "a.TextGrid", 20.0, **make_random_tiers(np.random.default_rng(seed), layout, 20.0))
    pattern = f"*{layout}"
    syllabify(tmp_path / "a.wav", tagger, within=pattern).save(tmp_path / "out")
    cases = [({"tier": pattern, "by_speaker": pooled},) * 2 for pooled in (False, True)]
    if layout == "words":  # the syllables tile the words, so they have the same turns
        cases.append((cases[1][0], {"by_speaker": True}))
    for model_options, tier_options in cases:
        expected = rates(tmp_path / "a.wav", tagger, **model_options)
        actual = measure_tier(tmp_path / "a.wav", annotations=tmp_path / "out", **tier_options)
        assert actual.syllables.sum() > 0 and actual.columns.tolist() == expected.columns
        for column, values in expected.to_pandas().items():
            assert actual[column].tolist() == pytest.approx(values.tolist(), abs=2e-4, nan_ok=True), column


def test_pauses_between_words_are_counted_within_turns(recording, tagger, tmp_path):
    tiers = {"Ana - words": [(0.5, 1.0, "so"), (8.0, 8.5, "it"), (11.0, 11.5, "goes")], "Bo - words": [(9, 10, "yes")]}
    write_textgrid(tmp_path / "a.TextGrid", **tiers)
    for name in ("* - words", "Ana - words"):
        table = rates(recording, tagger, tier=name, by_speaker=True).to_pandas()
        assert table.loc[0, ["speaker", "pauses", "pause_time", "speaking_time"]].tolist() == ["Ana", 1, 7.0, 1.5]


def test_tier_within_the_selected_speech_is_no_other_speaker(tmp_path):
    tiers = {"syllables": make_consecutive_intervals("abcdef"), "target words": [(0.1, 0.2, "a")]}
    table = measure_tier(write_textgrid(tmp_path / "a.TextGrid", 2.0, **tiers))
    assert "speaker" not in table and table.speech_rate.tolist() == [3.0]


def test_vowel_tier_takes_precedence_over_phone_tier(cli, tmp_path):
    tiers = {"syllables": [(0.0, 0.5, "aʃi")], "phones": [(0.0, 0.1, "a"), (0.1, 0.4, "ʃ"), (0.4, 0.5, "i")]}
    assert measure_tier(write_textgrid(tmp_path / "a.TextGrid", **tiers)).percent_v[0] == 40
    path = write_textgrid(tmp_path / "a.TextGrid", **tiers, vowels=[(0.0, 0.2, "a"), (0.4, 0.5, "i")])
    for options, expected, tier in (((), "60.0", "vowels"), (("--phone-tier", "phones"), "40.0", "phones")):
        err = cli("rate", path, "--syllable-tier", "syllables", *options, "--out", tmp_path / "a.csv")[2]
        assert read_rows(tmp_path / "a.csv")[0]["percent_v"] == expected and f"'syllables', '{tier}'" in err


def test_untranscribed_speech_is_neither_syllable_nor_pause(tmp_path):
    path = write_textgrid(tmp_path / "a.TextGrid", 2.0, syllables=[(0, 0.5, "a"), (0.5, 1.5, "spn"), (1.5, 2, "b")])
    assert measure_tier(path).loc[0, ["syllables", "pauses", "speech_rate"]].tolist() == [2, 0, 2.0]


def test_blank_half_of_syllable_split_in_praat_is_reported(cli, praat, recording, tagger, tmp_path):
    (path,) = syllabify(recording, tagger).save("out")
    assert "blank" not in cli("rate", path, "--syllable-tier", "syllables")[2]
    syllables = get_speech_intervals(read_tiers(path)[0])[3::4]
    fractions = np.random.default_rng(0).uniform(0.2, 0.9, len(syllables))
    splits = [start + fraction * (end - start) for (start, end, _), fraction in zip(syllables, fractions, strict=True)]
    commands = [f'Read from file: "{path}"', *(f"Insert boundary: 1, {time}" for time in splits)]
    (tmp_path / "split.praat").write_text("\n".join([*commands, f'Save as text file: "{path}"']))
    praat("split.praat")
    times = ", ".join(f"{time:.3f} to {syllable.end:.3f} s" for time, syllable in zip(splits, syllables, strict=True))
    assert f"count them: {times}\n" in cli("rate", path, "--syllable-tier", "syllables")[2]
    assert any(warning.endswith(times) for warning in evaluate(recording, tagger, annotations="out").warnings)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rate --phone-tier phones", "--phone-tier without --syllable-tier"),
        ("rate --vowels a", "--vowels without --syllable-tier"),
        ("rate --by-speaker", "--by-speaker without --tier"),
        ("rate --annotations .", "--annotations without --tier"),
        ("rate --tier-kind words", "--tier-kind needs --tier"),
        ("rate --tier words --tier-kind word", "expected one of words, utterances, turns"),
        ("rate --syllable-tier syllables --preset sbs", "a model or its stages with --syllable-tier"),
        ("rate --syllable-tier syllables --each-channel", "a channel with --syllable-tier"),
        ("rate --syllable-tier syllables --vowels a", "need a phone tier"),
        ("segment --annotations .", "--annotations without --within"),
        ("segment --elan", "--elan without --out"),
        ("segment --within vowels", "is a phone tier"),
    ],
)
def test_inapplicable_option_is_an_error(command, expected, cli, recording, tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", **dict.fromkeys(["words", "syllables", "vowels"], [(0.1, 0.5, "a")]))
    status, _, err = cli(*command.split(), recording)
    assert status == 1 and expected in err


def test_syllables_of_one_speaker_are_not_measured_in_turns_of_another(tmp_path):
    tiers = {"Ana - syllables": [(0.1, 0.5, "a")], "Ana - turns": [(0, 1, "a")], "Bo - turns": [(1, 2, "b")]}
    with pytest.raises(InputError, match="expected one tier for each"):
        measure_tier(write_textgrid(tmp_path / "a.TextGrid", **tiers), tier="* - turns")


@pytest.mark.parametrize("other_turn", [(5.0, 12.0, "and so on"), (3.0, 5.0, "oh yes")])
def test_overlap_with_unselected_speaker_is_stated(other_turn, cli, recording, tmp_path):
    tiers = {"Ana - utterances": [(0.1, 7.0, "so it goes")], "Bo - utterances": [other_turn]}
    write_textgrid(tmp_path / "a.TextGrid", **tiers)
    status, _, err = cli("rate", recording, "--tier", "Ana - utterances", "--out", "a.csv")
    assert status == 0 and "an unselected speaker overlaps for 2.00 s" in err
    assert [row["overlap_time"] for row in read_rows(tmp_path / "a.csv")] == ["2.0"]


def test_overlap_is_no_pause_and_pattern_selects_no_output_tier(recording, tagger, tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", **{"tx@A": [(0.1, 12.6, "so it goes")], "tx@B": [(5.0, 6.0, "oh yes")]})
    expected = rates(recording, tagger, tier="tx@*", by_speaker=True).to_pandas()
    (path,) = syllabify(recording, tagger, within="tx@*").save("out")
    for options in ({}, {"tier": "tx@*", "by_speaker": True}):
        actual = measure_tier(path, **options)
        for column in ("syllables", "pauses", "pause_time", "overlap_time"):
            assert actual[column][0] == expected[column][0]
