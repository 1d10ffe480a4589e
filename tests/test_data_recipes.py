"""The data recipes, on small fixtures in each source's published layout. eSpeak NG synthesizes the speech."""

import io
import json
import shutil
import subprocess
import sys

import mido
import numpy as np
import pytest
import soundfile
import soxr
import torch
from conftest import ROOT, skip_or_fail
from praatio import textgrid

from findsylls import SAMPLE_RATE, load_audio
from recipes.data import prepare, sounds
from recipes.data.file_lists import LIST_DIRECTORY, get_locale, read_file_lists, write_file_lists
from recipes.data.forced_alignment import align_ipa, align_waveform
from recipes.data.pronunciation import VOICES, AlignmentError, map_to_arpabet, phonemize_text
from recipes.data.random_midi import VOCAL_PROGRAMS, write_random_midi
from recipes.data.sources import READERS, get_source

FILE_LISTS = {
    "train": [
        "en-arctic bdl-arctic_a000 1 2",
        "en-librispeech 19-198-000 0 1 9",
        "en-vctk p225-00 1",
        "it-commonvoice 0a1b2c3d-1 1",
    ],
    "dev": ["de-emodb 03-a01F a", "en-children 0003-00003002 4"],
    "unlabelled": [
        "en-commonvoice unknown-4 1",
        "en-conversation 12-07c661a6a 1",
        "mul-commonvoice 0a1b2c3d-2 1-sv-SE 2-rw",
    ],
    "noise": ["dog-bark 3-144028- A"],
    "counts": [
        "en-conversation 11-07c661a6c 11",
        "en-repetitions pa-ta-k a",
        "zh-TW-commonvoice 0a1b2c3d-3 1",
        "zh-syllables ma 1",
    ],
}
HELD_OUT_LANGUAGES = {"es", "de", "fr", "pt", "th", "vi", "yue", "zh-HK"}


@pytest.fixture(scope="module")
def espeak():
    if not shutil.which("espeak-ng"):
        skip_or_fail("espeak-ng is not installed")


def synthesize_speech(text, voice="en-us", sample_rate=SAMPLE_RATE, silence_seconds=0.3):
    command = ["espeak-ng", "--stdout", "-s", "140", "-v", voice, text]
    samples, source_rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    samples = np.pad(soxr.resample(samples, source_rate, sample_rate), round(silence_seconds * sample_rate))
    return 0.8 * samples + np.random.default_rng(0).normal(0, 1e-3, len(samples))


def write_file(path, content, sample_rate=SAMPLE_RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="latin-1" if path.suffix == ".silb" else "utf-8")
    else:
        soundfile.write(path, content, sample_rate)


def write_speech(path, text, voice="en-us", sample_rate=SAMPLE_RATE):
    write_file(path, synthesize_speech(text, voice, sample_rate), sample_rate)


def read_intervals(path, tier):
    return textgrid.openTextgrid(str(path), includeEmptyIntervals=False).getTier(tier).entries


def read_labels(path, tier):
    return [interval.label for interval in read_intervals(path, tier)]


def write_commonvoice(root):
    for release, locale, table, number, voice, sentence in [
        ("6.1-2020-12-11", "it", "validated", 11, "it", '"La mela rossa'),  # the unbalanced quote is no CSV quoting
        ("6.1-2020-12-11", "sv-SE", "other", 21, "sv", "Min mamma."),
        ("6.1-2020-12-11", "rw", "validated", 22, "sw", "Muraho neza."),
        ("6.1-2020-12-11", "zh-TW", "validated", 31, "cmn-latn-pinyin", "你好，世界！"),
        ("13.0-delta-2023-03-09", "en", "invalidated", 41, "en-us", "Seven yellow lemons."),
    ]:
        directory, clip = root / f"cv-corpus-{release}" / locale, f"common_voice_{locale}_{number}.mp3"
        write_speech(directory / "clips" / clip, sentence, voice, 48_000)
        rows = [f"0a1b2c3d4e\t{clip}\t{sentence}\t2", f"ffffffff00\tcommon_voice_{locale}_99.mp3\tUnlisted.\t2"]
        write_file(directory / f"{table}.tsv", "\n".join(["client_id\tpath\tsentence\tup_votes", *rows, ""]))


def write_harper_valley(root):
    segments = []
    # start_ms counts from the start of the conversation, and offset_ms from the start of the recording.
    for index, role, text in [(1, "agent", "national bank"), (11, "caller", "you too goodbye")]:
        samples = synthesize_speech(text, sample_rate=8000, silence_seconds=2)
        write_file(root / "data" / "audio" / role / "07c661a60f194d1b.wav", samples, 8000)
        times = {"start_ms": 100, "offset_ms": 2000, "duration_ms": 1300}
        segments.append({"index": index, "speaker_role": role, "human_transcript": text, "transcript": "no", **times})
    write_file(root / "data" / "transcript" / "07c661a60f194d1b.json", json.dumps(segments))


@pytest.fixture(scope="module")
def sources(espeak, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    write_commonvoice(root / "commonvoice")
    write_harper_valley(root / "harper-valley")
    for path, text, sample_rate in [
        ("arctic/cmu_us_bdl_arctic/wav/arctic_a0001.wav", "Author of the danger trail", 16_000),
        ("arctic/cmu_us_bdl_arctic/wav/arctic_a0002.wav", "Not this case", 16_000),
        ("librispeech/train-clean-100/19/198/19-198-0000.flac", "chapter seven", 16_000),
        ("librispeech/train-clean-100/19/198/19-198-0001.flac", "the end", 16_000),
        ("vctk/wav48_silence_trimmed/p225/p225_001_mic1.flac", "Please call Stella", 48_000),
        ("speechocean/WAVE/SPEAKER0003/000030024.WAV", "Kate loves China", 16_000),
        ("emodb/wav/03a01Fa.wav", "kern ten", 16_000),
        ("esc10/001 - Dog bark/3-144028-A.ogg", "woof", 44_100),
        ("audio-cmn/64k/syllabs/cmn-ma1.mp3", "ma", 22_050),
        ("ddktor/data/raw/ddk_example.wav", "pa ta ka", 44_100),
    ]:
        write_speech(root / path, text, sample_rate=sample_rate)
    for path, text in {
        "arctic/cmu_us_bdl_arctic/etc/txt.done.data": '( arctic_a0001 "Author of the danger trail." )\n'
        '( arctic_a0002 "Not this case." )\n',
        "librispeech/train-clean-100/19/198/19-198.trans.txt": "19-198-0000 CHAPTER SEVEN\n19-198-0001 THE XQZT\n",
        "vctk/txt/p225/p225_001.txt": "Please call Stella.\n",
        "speechocean/train/text": "000010011\tWE CALL IT BEAR\n",
        "speechocean/test/text": "000030024\tKATE LOVES CHINA\n",
        "emodb/lablaut/03a01Faxx.lablaut": "signal 03a01Fa\nnfields 3\n#\n"
        "    0.300000   -1 _k\t\t\n    0.350000   -1 9\t+nas\t2\n    0.400000   -1 \t+lar\t\n"
        "    0.420000   -1 -lar\n    0.450000   -1 V\t\t\n    0.500000   -1 n\t+sil\t\n    0.700000   -1 .\t\t\n",
        "emodb/silb/03a01Fa.silb": "0.3\tkön\n0.45\tnen\n0.7\t.\n",
    }.items():
        write_file(root / path, text)
    for split, lines in FILE_LISTS.items():
        write_file(root / "lists" / f"{split}.txt", "".join(f"{line}\n" for line in lines))
    return root


def make_arguments(sources, output_directory, workers=1):
    options = [f"--{source}={sources / source}" for source in [*READERS, "lists"]]
    return [str(output_directory / "corpus"), str(output_directory / "aligned"), *options, f"--workers={workers}"]


@pytest.fixture(scope="module")
def prepared(sources, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    prepare.main(make_arguments(sources, directory))
    return directory


def test_prepare_writes_every_listed_recording_that_exists_and_aligns(prepared, sources, tmp_path):
    expected = read_file_lists(sources / "lists")
    expected["train", "en-librispeech"] = ["19-198-0000"]  # 0001 has an unknown word, and 0009 is missing
    write_file_lists(prepared / "corpus", tmp_path)
    assert read_file_lists(tmp_path) == expected
    for split in ("train", "dev"):
        for set_directory in (prepared / "corpus" / split).iterdir():
            assert sorted(path.stem for path in set_directory.glob("*.TextGrid")) == expected[split, set_directory.name]


@pytest.mark.parametrize(
    ("path", "tier", "expected"),
    [
        ("corpus/train/en-arctic/bdl-arctic_a0002", "words", ["not", "this", "case"]),
        ("corpus/train/en-librispeech/19-198-0000", "syllables", ["CH AE P", "T ER", "S EH", "V AH N"]),
        ("corpus/train/en-vctk/p225-001", "syllables", ["P L IY Z", "K AO L", "S T EH", "L AH"]),
        ("corpus/train/it-commonvoice/0a1b2c3d-11", "syllables", ["l a", "m ɛ", "l a", "r o", "ss a"]),
        ("corpus/dev/en-children/0003-000030024", "words", ["kate", "loves", "china"]),
        ("corpus/dev/de-emodb/03-a01Fa", "syllables", ["kön", "nen"]),
        ("aligned/en-commonvoice/unknown-41", "words", ["seven", "yellow", "lemons"]),
        ("aligned/en-conversation/12-07c661a6a1", "words", ["national", "bank"]),
        ("aligned/mul-commonvoice/0a1b2c3d-21-sv-SE", "syllables", ["m ɪ n", "m a", "m a"]),
    ],
)
def test_prepare_labels_each_source(prepared, path, tier, expected):
    assert read_labels(prepared / f"{path}.TextGrid", tier) == expected


def test_prepare_converts_emodb_onsets_to_intervals(prepared):
    directory = prepared / "corpus" / "dev" / "de-emodb"
    actual = list(map(tuple, read_intervals(directory / "03-a01Fa.TextGrid", "phones")))
    assert actual == [(0.3, 0.35, "_k"), (0.35, 0.45, "9"), (0.45, 0.5, "V"), (0.5, 0.7, "n+sil")]
    assert (directory / "vowels.txt").read_text().split() == ["9", "n+sil"]


def test_prepare_writes_prompts_and_counts(prepared):
    corpus = prepared / "corpus"
    assert (corpus / "unlabelled" / "mul-commonvoice" / "text.tsv").read_text() == (
        "file\ttext\n0a1b2c3d-21-sv-SE.opus\tMin mamma.\n0a1b2c3d-22-rw.opus\tMuraho neza.\n"
    )
    assert not (prepared / "aligned" / "mul-commonvoice" / "0a1b2c3d-22-rw.TextGrid").exists()
    assert {path.parent.name: path.read_text() for path in corpus.glob("counts/*/counts.tsv")} == {
        "en-conversation": "file\tsyllables\n11-07c661a6c11.opus\t4\n",
        "en-repetitions": "file\tsyllables\npa-ta-ka.flac\t75\n",
        "zh-TW-commonvoice": "file\tsyllables\n0a1b2c3d-31.opus\t4\n",
        "zh-syllables": "file\tsyllables\nma1.opus\t1\n",
    }


@pytest.mark.parametrize(
    ("output_path", "source_path", "start", "end", "min_correlation"),
    [
        ("dev/en-children/0003-000030024.flac", "speechocean/WAVE/SPEAKER0003/000030024.WAV", 0, None, 0.9999),
        ("train/en-vctk/p225-001.opus", "vctk/wav48_silence_trimmed/p225/p225_001_mic1.flac", 0, None, 0.8),
        (
            "counts/en-conversation/11-07c661a6c11.opus",
            "harper-valley/data/audio/caller/07c661a60f194d1b.wav",
            *(1.8, 3.5, 0.8),
        ),
    ],
)
def test_transcoding_preserves_timing(prepared, sources, output_path, source_path, start, end, min_correlation):
    actual = load_audio(prepared / "corpus" / output_path)
    expected = load_audio(sources / source_path, start=start, end=end)
    assert len(actual) == pytest.approx(len(expected), abs=1)
    assert np.corrcoef(actual[: len(expected)], expected[: len(actual)])[0, 1] > min_correlation


def test_prepare_resumes_and_reports_omissions(prepared, sources, tmp_path, capsys):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    interrupted = tmp_path / "corpus" / "train" / "en-arctic" / "bdl-arctic_a0002.opus"
    interrupted.unlink()
    inodes = {path: path.stat().st_ino for path in tmp_path.rglob("*.opus")}
    prepare.main(make_arguments(sources, tmp_path))
    assert interrupted.exists()
    assert {path: path.stat().st_ino for path in inodes} == inodes
    output = capsys.readouterr().out
    assert "train/en-librispeech: 1 left out: not in the source directory" in output
    assert "train/en-librispeech: 1 left out: a word of the prompt is not in the dictionary" in output
    assert "unlabelled/mul-commonvoice: 1 not aligned: no usable eSpeak voice for locale='rw'" in output


@pytest.mark.parametrize("source", READERS)
def test_prepare_rejects_a_wrong_source_directory(source, tmp_path):
    with pytest.raises(SystemExit, match=f"--{source}: .*{tmp_path.name}"):
        prepare.main([str(tmp_path / "corpus"), str(tmp_path / "aligned"), f"--{source}={tmp_path}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_align_command_runs_in_worker_processes(prepared, tmp_path):
    set_directory = prepared / "corpus" / "unlabelled" / "en-commonvoice"
    command = [sys.executable, "-m", "recipes.data.align", set_directory, "--out", tmp_path, "--workers", "2"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "en-commonvoice: 1 aligned\n", result.stderr
    path = "en-commonvoice/unknown-41.TextGrid"
    assert (tmp_path / path).read_text() == (prepared / "aligned" / path).read_text()


def test_alignment_locates_a_pause(espeak):
    first, second = synthesize_speech("mela", "it"), synthesize_speech("luna", "it")
    waveform = torch.from_numpy(np.concatenate([first, second])).float()
    words = align_waveform(waveform, "mela luna", "it")["words"]
    assert [word.start for word in words] == pytest.approx([0.3, len(first) / SAMPLE_RATE + 0.3], abs=0.05)
    with pytest.raises(AlignmentError, match="no path"):
        align_waveform(waveform[:8000], "mela luna " * 10, "it")


def test_alignment_reproduces_the_reference_phone_times(shared):
    errors = []
    for locale in ("cs", "el", "fi", "id", "pl", "tr"):
        path = sorted((shared / "corpus" / "train" / f"{locale}-commonvoice").glob("*.TextGrid"))[10]
        phones = read_intervals(path, "phones")
        words = [
            [phone.label for phone in phones if word.start <= phone.start < word.end]
            for word in read_intervals(path, "words")
        ]
        samples = (load_audio(path.with_suffix(".opus")).clamp(-1, 1) * 32767).short().numpy().tobytes()
        aligned = [phone for word in align_ipa(samples, words) for phone in word]
        errors += [abs(actual.start - expected.start) for actual, expected in zip(aligned, phones, strict=True)]
    assert np.mean(np.array(errors) < 0.021) > 0.9


@pytest.mark.parametrize(
    ("locale", "text", "expected"),
    [
        ("it", "La luna!", ["l a", "l u n a"]),
        ("zh-CN", "中国市场", ["ʈʂ ʊ ŋ", "k uo", "ʂ ɨ", "ʈʂʰ ɑ ŋ"]),
        ("ky", "өтө", ["ø t̪ ø"]),
    ],
)
def test_phonemize_text_returns_ipa_without_stress_or_tone(espeak, locale, text, expected):
    assert [" ".join(word) for word in phonemize_text(text, locale)] == expected


def test_phonemize_text_rejects_a_language_switch(espeak):
    with pytest.raises(AlignmentError, match="another language"):
        phonemize_text("Привет, weekend", "ru")


def test_map_to_arpabet():
    expected = {"aː": "AA", "aɪ": "AY", "t͡ʃ": "CH", "tsʲ": "T S", "cʰcʰ": "K", "ç": "HH", "ẽ": "EY", "uo": "UW AO"}
    assert {phone: " ".join(map_to_arpabet(phone)) for phone in expected} == expected
    with pytest.raises(AlignmentError, match="ǃ"):
        map_to_arpabet("ǃ")


def test_file_lists_exclude_held_out_languages_and_recordings_from_training():
    training, evaluation = set(), set()
    for (split, set_name), names in read_file_lists(LIST_DIRECTORY).items():
        source = get_source(split, set_name)
        assert source in READERS
        (evaluation if split in ("dev", "counts") else training).update((source, name) for name in names)
        if split in ("train", "unlabelled"):
            assert not {get_locale(set_name, name) for name in names} & HELD_OUT_LANGUAGES
        if split in ("train", "dev") and set_name not in ("de-emodb", "mt-commonvoice"):
            assert get_locale(set_name, names[0]) in {"en", *VOICES}
    assert training and evaluation and not training & evaluation


def test_file_lists_match_the_reference_corpus(shared, tmp_path):
    write_file_lists(shared / "corpus", tmp_path)
    assert read_file_lists(tmp_path) == read_file_lists(LIST_DIRECTORY)


def test_export_sounds_selects_crops_and_copies(tmp_path, monkeypatch):
    voices = sounds.HEDGEWARS_VOICES
    expected = {
        "random.wav": "train/music/random-0.opus",
        "hyperrogue/music/a.ogg": "train/music/hyperrogue-music-a-0.opus",
        "games/etr/music/short.ogg": None,
        "tuxpaint/sounds/giggle.wav": "train/human/laugh-tuxpaint-sounds-giggle-0.opus",
        "tuxpaint/stamps/animals/cow.ogg": "train/other/tuxpaint-stamps-animals-cow-0.opus",
        "tuxpaint/stamps/animals/cow_desc_es.ogg": None,
        f"{voices}/Default/Hello.ogg": None,
        f"{voices}/Default_ru/Laugh.ogg": "test/human/games-hedgewars-Data-Sounds-voices-Default_ru-Laugh.ogg",
        "scummvm/drascula/audio/track1.ogg": "test/songs/scummvm-drascula-audio-track1.ogg",
        "scummvm/drascula/audio/track10.ogg": "test/music/scummvm-drascula-audio-track10.ogg",
    }
    share_directory, output_directory = tmp_path / "share", tmp_path / "sounds"
    for path in expected:
        write_file(share_directory / path, 0.1 * np.sin(np.arange(3 * SAMPLE_RATE) / 5))
    with pytest.raises(FileNotFoundError, match="No audio file"):
        sounds.export_sounds(share_directory, output_directory, workers=1)
    assert not output_directory.exists()

    selections = [
        selection._replace(max_seconds=selection.max_seconds and 1)
        for selection in sounds.SELECTIONS
        if sounds.find_matches(share_directory, selection)
    ]
    monkeypatch.setattr(sounds, "SELECTIONS", selections)
    sounds.export_sounds(share_directory, output_directory, workers=1)
    actual = {path.relative_to(output_directory).as_posix() for path in output_directory.glob("*/*/*")}
    assert actual == set(filter(None, expected.values()))
    assert len(load_audio(output_directory / expected["hyperrogue/music/a.ogg"])) == SAMPLE_RATE
    song = "scummvm/drascula/audio/track1.ogg"
    assert (output_directory / expected[song]).read_bytes() == (share_directory / song).read_bytes()

    monkeypatch.setattr(sounds, "MAX_FILE_SECONDS", 2)
    sounds.export_sounds(share_directory, output_directory, workers=1)
    chunks = sorted(output_directory.glob("train/music/random-*"))
    assert [len(load_audio(path)) / SAMPLE_RATE for path in chunks] == [2, 1]


def test_random_midi_is_seeded_and_has_no_vocal_programs(tmp_path):
    for name in ("first.mid", "second.mid"):
        write_random_midi(tmp_path / name, phrase_count=100)
    assert (tmp_path / "first.mid").read_bytes() == (tmp_path / "second.mid").read_bytes()
    midi = mido.MidiFile(tmp_path / "first.mid")
    programs = {message.program for message in midi if message.type == "program_change"}
    assert len(programs) > 50 and not programs & VOCAL_PROGRAMS
    assert midi.length == pytest.approx(500, abs=5)
