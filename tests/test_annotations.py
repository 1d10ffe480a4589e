"""TextGrid and TIMIT parsing, vowel detection, syllable derivation, speakers and file pairing."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import make_consecutive_intervals, write_textgrid

from findsylls import InputError, evaluate
from findsylls.annotations.pairing import pair_files
from findsylls.evaluation.annotated_corpus import AnnotatedCorpus
from findsylls.evaluation.references import AnnotationOptions, read_reference
from findsylls.io.textgrid import read_textgrid


def get_labels(intervals):
    return [interval.label for interval in intervals]


def read_labels(directory, **labels):
    """The reference of a TextGrid whose tiers have consecutive intervals with these labels."""
    tiers = {name: make_consecutive_intervals(tier_labels) for name, tier_labels in labels.items()}
    return read_reference(write_textgrid(directory / "a.TextGrid", **tiers))


def test_all_textgrid_formats_are_read(shared):
    directory = shared / "inputs" / "textgrids"
    cases = json.loads((directory / "expected.json").read_text())
    assert len(cases) == 44
    for name, case in cases.items():
        actual = [
            (tier.name, [list(entry[::2] if tier.is_point else entry) for entry in tier.intervals])
            for tier in read_textgrid(directory / name)
        ]
        assert actual == [(tier["name"], tier["items"]) for tier in case["tiers"]], name


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text[:-4],
        lambda _: "",
        lambda _: "hello",
        lambda text: text.replace("size = 4", "size = 3"),
    ],
)
def test_corrupt_textgrid_raises_input_error(corrupt, tmp_path):
    path = write_textgrid(tmp_path / "a.TextGrid", syllables=make_consecutive_intervals(["ba", "di"]))
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(InputError, match="a.TextGrid"):
        read_textgrid(path)


@pytest.mark.parametrize(
    ("syllables", "phones"), [("Syllables", "phone"), ("syll", "MAU"), ("spk1 - syllables", "spk1 - phones")]
)
def test_tiers_are_selected_by_name(syllables, phones, tmp_path):
    tiers = {
        "tones": [(0.2, "H")],
        phones: make_consecutive_intervals("ba"),
        "microphone": make_consecutive_intervals("x"),
        syllables: [(0.1, 0.3, "BA")],
    }
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", **tiers))
    assert (get_labels(reference.syllables), get_labels(reference.nuclei)) == (["BA"], ["a"])


def test_ambiguous_or_missing_tiers_are_listed(tmp_path):
    path = write_textgrid(
        tmp_path / "a.TextGrid",
        **{"A - phones": make_consecutive_intervals("ba"), "B - phones": make_consecutive_intervals("do")},
    )
    with pytest.raises(InputError, match="'A - phones', 'B - phones'"):
        read_reference(path)
    assert get_labels(read_reference(path, AnnotationOptions(phone_tier="B - phones")).nuclei) == ["o"]
    with pytest.raises(InputError, match="no syllable or phone tier among 'notes'"):
        read_reference(write_textgrid(path, notes=make_consecutive_intervals("x")))


def test_available_levels_are_read(tmp_path):
    syllables_only = read_labels(tmp_path, syllables=["ba"])
    assert syllables_only.nuclei is None and get_labels(syllables_only.syllables) == ["ba"]
    points = read_reference(write_textgrid(tmp_path / "a.TextGrid", nuclei=[(0.2, "1")]))
    assert points.syllables is None and points.nuclei[0].start == 0.2
    words = write_textgrid(
        tmp_path / "a.TextGrid", words=[(0.1, 0.5, "baba")], phones=make_consecutive_intervals("baba")
    )
    assert get_labels(read_reference(words, AnnotationOptions(words=True)).syllables) == ["baba"]


@pytest.mark.parametrize(
    ("vowels", "consonants"),
    [
        ("a á ɛ̀ ã iː aɪ ə ɔ̃ n̩ r̩ y ɯ u˥˩ ˈe ja a55 ɚ e̯a", "p tʃ n j w ʔ ŋ kʷ i̯ ç ɾ ñ j1"),
        ("AA1 ER0 IY2 AH", "Y V W NG HH P"),
        ("ax-h axr ux el en ix", "y q dx kcl hv nx"),
        ("@ { A: OY aI 2: 9 6 V n= Q", "p S N j ? C r\\ 4 tS <usb>"),
    ],
    ids=["IPA", "ARPAbet", "TIMIT", "SAMPA"],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_vowels_are_recognised(vowels, consonants, form, tmp_path):
    vowels, consonants = (unicodedata.normalize(form, text).split() for text in (vowels, consonants))
    assert get_labels(read_labels(tmp_path, phones=consonants + vowels).nuclei) == vowels


@pytest.mark.slow
def test_detected_vowels_match_corpus_vowel_lists(shared, tmp_path):
    for vowel_file in (shared / "corpus").glob("*/*/vowels.txt"):
        mismatch_count = total = 0
        for path in sorted(vowel_file.parent.glob("*.TextGrid"))[:30]:
            (tmp_path / "a.TextGrid").write_bytes(path.read_bytes())
            expected = read_reference(path).nuclei
            differing = set(map(tuple, read_reference(tmp_path / "a.TextGrid").nuclei)) ^ set(map(tuple, expected))
            mismatch_count += sum(
                label not in ("ja", "ju") for _, _, label in differing
            )  # the Russian list omits these
            total += len(expected)
        assert mismatch_count <= 0.01 * total, vowel_file


def test_vowel_list_overrides_detection(tmp_path):
    path = write_textgrid(tmp_path / "a.TextGrid", phones=make_consecutive_intervals(["m", "a", "ŋ"]))
    (tmp_path / "vowels.txt").write_text("m, ŋ\n", encoding="utf-16")
    assert get_labels(read_reference(path).nuclei) == ["m", "ŋ"]
    assert get_labels(read_reference(path, AnnotationOptions(vowels=["m"])).nuclei) == ["m"]
    with pytest.raises(InputError, match="a.TextGrid: no vowel.*--vowels"):
        read_reference(path, AnnotationOptions(vowels=["o"]))


def test_pause_patterns_match_entire_labels(tmp_path):
    labels = ["spa", "sil", "SIL", "{SIL}", "silk", "sp", "pau", "h#", "<p:>", " ", "crisp"]
    assert get_labels(read_labels(tmp_path, syllables=labels).syllables) == ["spa", "silk", "crisp"]


@pytest.mark.parametrize(
    "expected",
    [
        "EH1 K . S T R AH0",
        "S IH1 NG . ER0",
        "AE1 T . L AH0 S",
        "eh k . s epi m ae",
        "a . p l a",
        "a n . t a",
        "a k . s i . o",
        "a . t ɾ a s",
    ],
)
def test_syllables_are_derived_by_maximal_onset(expected, tmp_path):
    path = write_textgrid(tmp_path / "a.TextGrid", phones=make_consecutive_intervals(expected.replace(".", "").split()))
    assert " . ".join(get_labels(read_reference(path).syllables)) == expected


def test_timit_files_are_read_and_words_bound_syllables(tmp_path):
    phones = ["h#", "ae", "tcl", "t", "ax", "pcl", "p", "l", "ay", "pau", "ow", "h#"]
    (tmp_path / "SA1.PHN").write_text(
        "".join(f"{1600 * index} {1600 * index + 1600} {phone}\r\n" for index, phone in enumerate(phones))
    )
    (tmp_path / "SA1.WRD").write_text("1600 6400 at\n6400 14400 apply\n16000 17600 oh\n")
    reference = read_reference(tmp_path / "SA1.PHN")
    assert get_labels(reference.syllables) == ["ae tcl t", "ax", "pcl p l ay", "ow"]
    assert (reference.syllables[0].start, reference.end) == (0.1, 1.2)


def test_mutated_textgrids_parse_or_raise_input_error(shared, tmp_path):
    random, outcomes = np.random.default_rng(0), set()
    fragments = [b'"', b"nan", b"-", b"1e999", b"9" * 25, b"\n", b"[", b"!", b"\xff\xff", b"\0", b"<absent>", b"0", b""]
    for source in sorted((shared / "inputs" / "textgrids").glob("*.TextGrid")):
        for _ in range(20):
            data = bytearray(source.read_bytes())
            for offset in random.integers(len(data), size=random.integers(1, 4)):
                data[offset : offset + random.integers(6)] = fragments[random.integers(len(fragments))]
            (tmp_path / "a.TextGrid").write_bytes(data)
            for read in (read_textgrid, read_reference):
                try:
                    actual = read(tmp_path / "a.TextGrid")
                except InputError as error:
                    assert "a.TextGrid" in str(error)
                    outcomes.add("error")
                else:
                    outcomes.add("tiers")
                    assert read is read_reference or all(
                        -1e308 < start <= end < 1e308 for tier in actual for start, end, _ in tier.intervals
                    )
    assert outcomes == {"error", "tiers"}


@pytest.fixture(scope="module")
def cases(shared):
    return shared / "inputs" / "annotations"


def evaluate_levels(directory, model, **options):
    report = evaluate(directory, model, resamples=0, **options).to_dict()
    return [report[level] for level in ("nucleus", "boundary", "span")]


@pytest.mark.parametrize(
    "name", ["trigraphs", "buckeye_nasal", "buckeye_noise", "binary_grid", "two_speakers", "same_name"]
)
def test_annotation_variants_score_like_the_clean_file(name, cases, tagger):
    assert evaluate_levels(cases / name, tagger) == evaluate_levels(cases / "clean", tagger)


@pytest.mark.parametrize(
    ("name", "nuclei"), [("pinyin_y", 6), ("tied_diphthong", 3), ("point_syllables", 13), ("mfa_spn", 10)]
)
def test_nucleus_counts_of_annotation_variants(name, nuclei, cases):
    assert len(read_reference(cases / name / "a.TextGrid").nuclei) == nuclei


@pytest.mark.parametrize(
    ("name", "options", "skipped"),
    [
        ("mfa_spn", AnnotationOptions(), [0.778, 1.538]),
        ("two_speakers", AnnotationOptions(phone_tier="A - phones"), [1.858, 3.378]),
    ],
)
def test_unknown_words_and_excluded_speakers_are_skipped(name, options, skipped, cases, tagger):
    assert read_reference(cases / name / "a.TextGrid", options).skipped.tolist() == [skipped]
    assert evaluate_levels(cases / name, tagger, annotation_options=options)[0]["insertions"] <= 1


def test_overlapping_speech_is_skipped(tmp_path):
    tiers = {
        "A - syllables": make_consecutive_intervals("abcdef"),
        "B - syllables": [(0.32, 0.48, "mm"), (0.9, 1.0, "yes")],
    }
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", **tiers))
    assert get_labels(reference.syllables) == [*"abef", "yes"] and reference.skipped.tolist() == [[0.3, 0.5]]


def test_turns_of_three_speakers_are_all_annotated(tmp_path):
    starts = {"A": [0], "B": range(2, 11), "C": [12]}
    tiers = {f"{name} - syllables": [(start, start + 1, name) for start in starts[name]] for name in starts}
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", **tiers))
    assert len(reference.syllables) == 11 and reference.skipped_seconds == 0


def test_tier_is_selected_by_number(tmp_path):
    path = write_textgrid(
        tmp_path / "a.TextGrid", first=make_consecutive_intervals("ba"), second=make_consecutive_intervals("do")
    )
    path.write_text(path.read_text().replace('"first"', '""').replace('"second"', '""'))
    assert get_labels(read_reference(path, AnnotationOptions(phone_tier="2")).nuclei) == ["o"]


def test_sppas_aligned_tiers_are_preferred(tmp_path):
    tiers = {
        "Phones": [(0.1, 0.5, "b-a d-o")],
        "PhonAlign": make_consecutive_intervals("bado"),
        "TokensAlign": [(0.1, 0.5, "bado")],
    }
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", **tiers))
    assert get_labels(reference.syllables) == ["b a", "d o"] and reference.tiers == ("PhonAlign", "TokensAlign")


def test_ambiguous_file_uses_corpus_alphabet(tmp_path):
    write_textgrid(tmp_path / "a.TextGrid", phones=make_consecutive_intervals(["zh", "ong1", "g", "uo2"]))
    short = write_textgrid(tmp_path / "b.TextGrid", phones=make_consecutive_intervals(["y", "i", "g", "e"]))
    corpus = AnnotatedCorpus(tmp_path)
    corpus.pair_by_name([str(tmp_path / "b.wav")])
    assert get_labels(corpus.get_reference(short).nuclei) == ["i", "e"] != get_labels(read_reference(short).nuclei)


def test_inconsistent_nuclei_are_rejected_or_ignored(tmp_path):
    path = write_textgrid(
        tmp_path / "a.TextGrid",
        syllables=make_consecutive_intervals("s" * 30),
        phones=make_consecutive_intervals("ta" * 2 + "t" * 26),
    )
    with pytest.raises(InputError, match="30 syllables, but 2 nuclei"):
        read_reference(path)
    stale = read_reference(
        write_textgrid(path, syllables=make_consecutive_intervals("abc"), nuclei=[(0.15, "1"), (0.3, "2")])
    )
    assert stale.nuclei is None and len(stale.syllables) == 3 and "only the syllables" in stale.warnings[0]


def test_long_gap_is_unannotated_unless_labelled_as_pause(cases, tagger, tmp_path):
    syllables = [(1.0, 1.2, "a"), (6.2, 6.4, "b"), (20.0, 20.2, "c"), (20.2, 40.0, "sil")]
    reference = read_reference(write_textgrid(tmp_path / "a.TextGrid", 180.0, syllables=syllables))
    assert reference.skipped.tolist() == [[6.4, 20.0], [40.0, 180.0]]
    shutil.copy(cases / "clean" / "a.flac", tmp_path)
    report = evaluate(tmp_path, tagger)
    assert report.to_dict()["unannotated_seconds"] == pytest.approx(153.6) and "153.6 s" in "".join(report.warnings)


def test_thousands_of_files_with_equal_stems_are_paired():
    actual = pair_files(
        [f"/wav/s{index}/audio.wav" for index in range(2000)],
        [Path(f"/grids/s{index}/audio.TextGrid") for index in range(2000)],
    )
    assert actual == {index: index for index in range(2000)}


NFD = unicodedata.normalize("NFD", "été")


@pytest.mark.parametrize(
    ("recordings", "annotations", "expected"),
    [
        ("a/s1 b/s1", "b/s1 a/s1", {0: 1, 1: 0}),
        ("сказка 故事 été", f"故事 {NFD} сказка", {0: 2, 1: 0, 2: 1}),
        ("s1_11 s11_1 s1", "s11_1 s1_11 s1_12", {0: 1, 1: 0}),
        ("wav/a/s1 wav/b/s1", "tg/b/s1_aligned tg/a/s1_aligned", {0: 1, 1: 0}),
        ("a/wav/s1 b/wav/s1", "b/tg/s1 a/tg/s1", {0: 1, 1: 0}),
        ("wav/a/s1 wav/b/s2", "tg/b/s1 tg/b/s2 tg/a/s3", {1: 1}),
        ("a/s1 b/s2", "b/s1 b/s2", {1: 1}),
        ("s1 s1_slow", "s1_slow", {1: 0}),
        ("s1", "s1_first s1_second", {}),
        ("s1", "s1.findsylls s1", {0: 1}),
        ("take.1 take.2", "take.2 take.1", {0: 1, 1: 0}),
    ],
)
def test_recordings_pair_with_annotations(recordings, annotations, expected):
    assert (
        pair_files(
            [f"/c/{name}.wav" for name in recordings.split()],
            [Path(f"/c/{name}.TextGrid") for name in annotations.split()],
        )
        == expected
    )


@pytest.mark.parametrize(
    "names", [["s2.wav"], ["s2"], ["b/s2.wav"], ["C:\\data\\b\\s2.WAV"], ["/elsewhere/c/b/s2.flac"]]
)
def test_prediction_paths_from_other_machines_are_paired(names):
    assert pair_files(names, [Path("/c/a/s1.TextGrid"), Path("/c/b/s2.TextGrid")]) == {0: 1}


def test_empty_timit_file_is_an_error(tmp_path):
    (tmp_path / "a.PHN").touch()
    with pytest.raises(InputError, match="the label file is empty"):
        read_reference(tmp_path / "a.PHN")
