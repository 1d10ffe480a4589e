"""Build the non-speech sounds from openly licensed Debian 12 packages.

Writes OUTPUT_DIRECTORY/train/{music,human,other} as 16 kHz mono Opus, and OUTPUT_DIRECTORY/test/{music,songs,human,
other} as unchanged copies. Requires apt-get, dpkg and fluidsynth. The packages are unpacked, never installed.
"""

import argparse
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from joblib import Parallel, delayed

from findsylls import SAMPLE_RATE, load_audio
from recipes.data.output import write_audio
from recipes.data.random_midi import write_random_midi

BIT_RATE = 18_000
MAX_FILE_SECONDS = 300
MIDI_PHRASE_COUNT = 960
SOUND_FONT = "sounds/sf2/FluidR3_GM.sf2"

# From each package's copyright file.
LICENCES = {
    "singularity-music": "CC BY-SA 3.0",
    "hyperrogue-music": "CC BY-SA 3.0",
    "scratch": "CC BY-SA 3.0",
    "tuxpaint-stamps-default": "GPL 2",
    "hedgewars-data": "GFDL 1.3 and GPL 2",
    "extremetuxracer-data": "GPL 2 or later",
    "frozen-bubble-data": "GPL 2",
    "neverball-common": "GPL 2 or later",
    "supertux-data": "GPL 2 or later, and CC BY-SA",
    "planetblupi-music-ogg": "GPL 3 or later",
    "xmoto-data": "GPL 2 or later",
    "lincity-ng-data": "GPL 2 or later, and CC BY-SA 2.0",
    "fluid-soundfont-gm": "MIT",
    "btanks-data": "GPL, with Battle Tanks' exception",
    "crossfire-client": "GPL 2 or later",
    "fillets-ng-data": "GPL 2",
    "lmms-common": "GPL 2 or later",
    "mirrormagic-data": "GPL",
    "plee-the-bear-data": "CC BY-SA 3.0",
    "tkabber": "GPL 2 or later",
    "trackballs-data": "GPL 2 or later",
    "tuxpaint-data": "GPL 2 or later",
    # Test split only.
    "asc-music": "GPL 2 or later",
    "drascula-music": "Drascula's free licence",
    "wesnoth-1.16-data": "GPL 2 or later",
}


class Selection(NamedTuple):
    """The audio files whose path under usr/share starts with a match of the regular expression `pattern`."""

    subset: str
    pattern: str
    max_seconds: float | None = None  # the openings of many tracks are more varied than a few whole tracks
    min_bytes: int = 0
    prefix: str = ""  # of the output name: training finds laughter by the pattern *laugh*, in either case


SCRATCH = "scratch/Media/Sounds"
HEDGEWARS_VOICES = "games/hedgewars/Data/Sounds/voices"
SONG = r".*/track(1|2|29|30|31)\.ogg"  # these have lyrics, and therefore syllables
SELECTIONS = [
    Selection("train/music", f"(games/singularity/music|hyperrogue/music|{SCRATCH}/Music Loops)/", max_seconds=100),
    Selection(
        "train/music",
        "(games/(etr/music|frozen-bubble/snd|hedgewars/Data/Music|neverball/bgm|supertux2/music|xmoto/Textures/Musics"
        "|lincity-ng/music)|planetblupi/music)/",
        max_seconds=45,
        min_bytes=300 * 1024,  # excludes sound effects
    ),
    Selection("train/music", r"random\.wav"),  # from render_random_midi
    Selection("train/human", f"{SCRATCH}/Human/(Laugh|Cough|Sneeze|Baby)"),
    Selection("train/human", f"{HEDGEWARS_VOICES}/(British|Default|HillBilly|Mobster|Pirate|Surfer)/(Laugh|.*Cough)"),
    Selection("train/human", f"{HEDGEWARS_VOICES}/(Robot|Singer)/Laugh"),
    Selection("train/human", "games/(btanks|crossfire-client|trackballs)/.*[Ll]augh"),
    Selection("train/human", "games/fillets-ng/sound/(viking2/en/dr-7-sm|aztec/en/bot-x-smich)", prefix="laugh-"),
    Selection("train/human", "games/mirrormagic/sounds/snd_classic/lachen|tuxpaint/sounds/giggle", prefix="laugh-"),
    Selection("train/human", "lmms/samples/misc/breath|tkabber/sounds/default/sigh|games/plee-the-bear/.*/snore"),
    Selection("train/other", f"{SCRATCH}/(Animal|Instruments|Percussion|Effects)/"),
    Selection("train/other", "tuxpaint/stamps/(animals|hobbies|household|vehicles)/(?!.*_desc)"),  # _desc is speech
    Selection("test/music", f"(games/asc/music|scummvm/drascula)(?!{SONG})/"),
    Selection("test/songs", f"scummvm/drascula{SONG}"),
    Selection("test/human", f"{HEDGEWARS_VOICES}/(Default_pl|Default_ru|Default_uk|Russian)/(Laugh|.*Cough)"),
    Selection("test/human", "games/wesnoth/.*laugh"),
    Selection("test/other", r"games/wesnoth/1\.16/data/core/sounds/(.*ambient|(.*/)?(wolf|horse|bat-))"),
]


def unpack_packages(directory: Path) -> Path:
    """Download and unpack the packages of LICENCES in `directory`, and return its usr/share."""
    subprocess.run(["apt-get", "download", *LICENCES], cwd=directory, check=True)
    for package in directory.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, directory], check=True)
    return directory / "usr" / "share"


@cache
def list_audio_files(directory: Path) -> list[Path]:
    paths = (path for path in directory.rglob("*") if path.suffix in (".ogg", ".wav", ".mp3") and not path.is_symlink())
    return sorted(path.relative_to(directory) for path in paths)


def find_matches(share_directory: Path, selection: Selection) -> list[Path]:
    """The selected files, relative to `share_directory`."""
    return [
        path
        for path in list_audio_files(share_directory)
        if re.match(selection.pattern, path.as_posix())
        and (share_directory / path).stat().st_size > selection.min_bytes
    ]


def export_file(selection: Selection, source_path: Path, output_path: Path) -> None:
    """Copy a test file, or transcode a training file into numbered chunks of at most MAX_FILE_SECONDS."""
    if selection.subset.startswith("test/"):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, output_path)
        return
    waveform = load_audio(source_path, end=selection.max_seconds)
    for index, chunk in enumerate(waveform.split(MAX_FILE_SECONDS * SAMPLE_RATE)):
        write_audio(output_path.with_name(f"{output_path.stem}-{index}.opus"), chunk, BIT_RATE)


def render_random_midi(share_directory: Path) -> None:
    midi_path, audio_path = share_directory / "random.mid", share_directory / "random.wav"
    write_random_midi(midi_path, MIDI_PHRASE_COUNT)
    command = ["fluidsynth", "-niq", "-r", str(SAMPLE_RATE), "-F", audio_path, share_directory / SOUND_FONT, midi_path]
    subprocess.run(command, check=True, capture_output=True)  # it warns of each program change on the drum channel


def export_sounds(share_directory: Path, output_directory: Path, workers: int) -> None:
    jobs = []
    for selection in SELECTIONS:
        if not (paths := find_matches(share_directory, selection)):
            raise FileNotFoundError(f"No audio file in {share_directory} matches pattern={selection.pattern!r}.")
        for path in paths:
            output_path = output_directory / selection.subset / (selection.prefix + "-".join(path.parts))
            jobs.append(delayed(export_file)(selection, share_directory / path, output_path))
    Parallel(workers)(jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--workers", type=int, default=-1, help="number of processes (default: one for each core)")
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        share_directory = unpack_packages(Path(directory))
        render_random_midi(share_directory)
        export_sounds(share_directory, args.output_directory, args.workers)


if __name__ == "__main__":
    main()
