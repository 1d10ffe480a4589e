"""One reader for each public corpus, in its published layout.

A reader takes the source's root directory, a set's name and the names of its recordings, and yields a `Recording` for
each name that the source's index holds.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from findsylls.io.tiers import Interval
from recipes.data.file_lists import get_locale

TURN_MARGIN_SECONDS = 0.2  # before and after each Harper Valley segment
DDKTOR_SYLLABLE_COUNT = 75  # model-labelled: the repository marks only the windows of the four tasks


class Recording(NamedTuple):
    name: str
    path: Path
    text: str = ""
    start: float = 0.0  # seconds
    end: float | None = None
    tiers: dict[str, list[Interval]] | None = None  # the source's own labels
    syllable_count: int | None = None


def read_tsv(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)


def read_kaldi_text(path: Path) -> dict[str, str]:
    """The lines `ID TEXT` of a file."""
    return dict(line.split(maxsplit=1) for line in path.read_text(encoding="utf-8").splitlines())


def read_commonvoice(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """Common Voice: cv-corpus-*/LOCALE/{clips,validated.tsv,invalidated.tsv,other.tsv}, for any number of releases."""
    names_by_clip = {f"common_voice_{get_locale(set_name, name)}_{name.split('-')[1]}.mp3": name for name in names}
    for locale in sorted({get_locale(set_name, name) for name in names}):
        for table in ("validated", "invalidated", "other"):
            for table_path in sorted(root.glob(f"cv-corpus-*/{locale}/{table}.tsv")):
                for row in read_tsv(table_path):
                    if row["path"] in names_by_clip and (path := table_path.parent / "clips" / row["path"]).exists():
                        yield Recording(names_by_clip.pop(row["path"]), path, row["sentence"])


def read_librispeech(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """LibriSpeech: SUBSET/SPEAKER/CHAPTER/{SPEAKER-CHAPTER-NUMBER.flac,SPEAKER-CHAPTER.trans.txt}."""
    for name in names:
        speaker, chapter, _ = name.split("-")
        for path in root.glob(f"*/{speaker}/{chapter}/{name}.flac"):
            yield Recording(name, path, read_kaldi_text(path.with_name(f"{speaker}-{chapter}.trans.txt"))[name])


def read_speechocean(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """speechocean762: WAVE/SPEAKER*/*.WAV and {train,test}/text."""
    texts = read_kaldi_text(root / "train" / "text") | read_kaldi_text(root / "test" / "text")
    for name in names:
        speaker, utterance = name.split("-")
        if utterance in texts:
            yield Recording(name, root / "WAVE" / f"SPEAKER{speaker}" / f"{utterance}.WAV", texts[utterance])


def read_vctk(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """VCTK 0.92: wav48_silence_trimmed/SPEAKER/*_mic1.flac and txt/SPEAKER/*.txt."""
    for name in names:
        speaker, number = name.split("-")
        audio_path = root / "wav48_silence_trimmed" / speaker / f"{speaker}_{number}_mic1.flac"
        for text_path in root.glob(f"txt/{speaker}/{speaker}_{number}.txt"):
            yield Recording(name, audio_path, text_path.read_text(encoding="utf-8"))


def read_arctic(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """CMU ARCTIC: cmu_us_SPEAKER_arctic/{wav,etc/txt.done.data}."""
    for name in names:
        speaker, utterance = name.split("-")
        for text_path in root.glob(f"cmu_us_{speaker}_arctic/etc/txt.done.data"):
            if match := re.search(rf'\( *{utterance} "(.*)" *\)', text_path.read_text(encoding="utf-8")):
                yield Recording(name, text_path.parent.parent / "wav" / f"{utterance}.wav", match[1])


def read_emodb(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """The Berlin Database of Emotional Speech, as its authors distribute it: wav, lablaut and silb."""
    for name in names:
        stem = name.replace("-", "")
        for path in root.glob(f"wav/{stem}.wav"):
            phones = read_emodb_phones(root / "lablaut" / f"{stem}xx.lablaut")
            lines = (root / "silb" / f"{stem}.silb").read_text(encoding="latin-1")
            syllables = convert_onsets(re.findall(r"^\s*([\d.]+)[ \t]+(\S+)", lines, re.MULTILINE))
            yield Recording(name, path, tiers={"phones": phones, "syllables": syllables})


def read_emodb_phones(path: Path) -> list[Interval]:
    """Read an xlabel file: a header that ends with `#`, then lines `TIME COLOUR PHONE<tab>DIACRITICS<tab>STRESS`."""
    body = path.read_text(encoding="latin-1").partition("\n#")[2]
    # A line without a phone changes the voice quality within the previous phone.
    rows = re.findall(r"^\s*([\d.]+) +-?\d+ ([^\s+-]+)(.*)", body, re.MULTILINE)
    return convert_onsets([(time, f"{phone}+sil" if "+sil" in rest else phone) for time, phone, rest in rows])


def convert_onsets(onsets: list[tuple[str, str]]) -> list[Interval]:
    """Intervals from (start time, label) pairs. The label `.` starts a pause."""
    intervals = (Interval(float(start), float(end), label) for (start, label), (end, _) in pairwise(onsets))
    return [interval for interval in intervals if interval.label != "." and interval.start < interval.end]


def read_harper_valley(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """Gridspace-Stanford Harper Valley: data/audio/{agent,caller}/*.wav and data/transcript/*.json."""
    transcript_paths = {path.stem[:8]: path for path in root.glob("data/transcript/*.json")}
    for name in names:
        # A name is the speaker, 8 digits of the call's id, the initial of the role and the segment's index.
        call, index = re.fullmatch(r"\d+-(\w{8})[ac](\d+)", name).groups()
        if call not in transcript_paths:
            continue
        for segment in json.loads(transcript_paths[call].read_bytes()):
            if segment["index"] == int(index):
                path = root / "data" / "audio" / segment["speaker_role"] / f"{transcript_paths[call].stem}.wav"
                start = segment["offset_ms"] / 1000
                end = start + segment["duration_ms"] / 1000 + TURN_MARGIN_SECONDS
                yield Recording(name, path, segment["human_transcript"], max(start - TURN_MARGIN_SECONDS, 0.0), end)


def read_esc10(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """ESC-10: a directory of Ogg files for each class, such as `001 - Dog bark`."""
    for directory in root.glob(f"* - {set_name.replace('-', ' ').capitalize()}"):
        for name in names:
            yield Recording(name, directory / f"{name}.ogg")


def read_audio_cmn(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """audio-cmn: 64k/syllabs/cmn-*.mp3."""
    for name in names:
        yield Recording(name, root / "64k" / "syllabs" / f"cmn-{name}.mp3", syllable_count=1)


def read_ddktor(root: Path, set_name: str, names: list[str]) -> Iterator[Recording]:
    """DDKtor: data/raw/ddk_example.wav."""
    (name,) = names
    yield Recording(name, root / "data" / "raw" / "ddk_example.wav", syllable_count=DDKTOR_SYLLABLE_COUNT)


READERS: dict[str, Callable[[Path, str, list[str]], Iterator[Recording]]] = {
    "commonvoice": read_commonvoice,
    "librispeech": read_librispeech,
    "speechocean": read_speechocean,
    "vctk": read_vctk,
    "arctic": read_arctic,
    "emodb": read_emodb,
    "harper-valley": read_harper_valley,
    "esc10": read_esc10,
    "audio-cmn": read_audio_cmn,
    "ddktor": read_ddktor,
}
# The other speech sets are named LOCALE-SOURCE.
SOURCES_BY_SET = {
    "en-learners": "speechocean",
    "en-children": "speechocean",
    "en-conversation": "harper-valley",
    "zh-syllables": "audio-cmn",
    "en-repetitions": "ddktor",
}


def get_source(split: str, set_name: str) -> str:
    """The key in READERS of a set's source."""
    return "esc10" if split == "noise" else SOURCES_BY_SET.get(set_name, set_name.rpartition("-")[2])
