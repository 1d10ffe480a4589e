"""Words, syllables and phones of one recording, by forced alignment with PocketSphinx's US English model."""

import re
from functools import cache
from itertools import islice

from pocketsphinx import Decoder
from torch import Tensor

from findsylls.annotations.onsets import derive_syllables
from findsylls.annotations.phones import Alphabet, Sonority, classify_sonority
from findsylls.io.tiers import Interval
from recipes.data.pronunciation import AlignmentError, map_to_arpabet, phonemize_text

# Frames are 10 ms apart and 25.6 ms long, so the boundary between two lies 8 ms after the second begins.
FRAME_STEP_MS, FRAME_OFFSET_MS = 10, 8


@cache
def get_decoder() -> Decoder:
    return Decoder(lm=None, bestpath=False, loglevel="FATAL")


def split_english_words(text: str) -> list[str]:
    words = re.findall(r"\w+(?:'\w+)*", text.lower().replace("’", "'"))
    if not all(map(get_decoder().lookup_word, words)):
        raise AlignmentError("a word of the prompt is not in the dictionary")
    return words


def count_english_syllables(text: str) -> int:
    """The number of vowels in the first dictionary pronunciation of each word."""
    phones = " ".join(map(get_decoder().lookup_word, split_english_words(text))).split()
    return classify_sonority(phones, Alphabet.ARPABET).count(Sonority.NUCLEUS)


def align_words(samples: bytes, words: list[str]) -> list[list[Interval]]:
    """The ARPAbet phone intervals of each dictionary word in `words`. `samples` is 16-bit PCM at 16 kHz."""
    decoder = get_decoder()

    def decode_samples() -> None:
        decoder.start_utt()
        decoder.process_raw(samples, full_utt=True)
        decoder.end_utt()

    def to_interval(phone) -> Interval:
        frames = phone.start, phone.start + phone.duration
        return Interval(*((frame * FRAME_STEP_MS + FRAME_OFFSET_MS) / 1000 for frame in frames), phone.name)

    if not words or not samples:
        raise AlignmentError("the prompt or the recording is empty")
    try:
        decoder.set_align_text(" ".join(words))
        decode_samples()  # selects pronunciations and pauses
        decoder.set_alignment()
        decode_samples()  # locates the phones
    except RuntimeError as error:
        raise AlignmentError("the aligner found no path through the prompt") from error
    aligned = [list(map(to_interval, word)) for word in decoder.get_alignment() if word.name[0] not in "<[("]
    if len(aligned) != len(words):
        raise AlignmentError("the aligner found no path through the prompt")
    return aligned


def align_ipa(samples: bytes, words: list[list[str]]) -> list[list[Interval]]:
    """The phone intervals of each word, given and labelled as IPA phones."""
    decoder, entries = get_decoder(), []
    for word in words:
        pronunciation = [arpabet for phone in word for arpabet in map_to_arpabet(phone)]
        entries.append("_".join(pronunciation))  # upper case, so distinct from the English entries
        if decoder.lookup_word(entries[-1]) is None:
            decoder.add_word(entries[-1], " ".join(pronunciation), update=False)
    return [
        [merge_intervals(list(islice(intervals, len(map_to_arpabet(phone)))), phone) for phone in word]
        for word, intervals in zip(words, map(iter, align_words(samples, entries)), strict=True)
    ]


def merge_intervals(intervals: list[Interval], label: str) -> Interval:
    return Interval(intervals[0].start, intervals[-1].end, label)


def get_alphabet(locale: str) -> Alphabet:
    return Alphabet.ARPABET if locale == "en" else Alphabet.IPA


def align_waveform(waveform: Tensor, text: str, locale: str) -> dict[str, list[Interval]]:
    """The tiers words, syllables and phones of a 16 kHz waveform. Raises `AlignmentError` if `text` does not align."""
    prompt = split_english_words(text) if locale == "en" else phonemize_text(text, locale)
    samples = (waveform.clamp(-1, 1) * 32767).short().numpy().tobytes()
    aligned = (align_words if locale == "en" else align_ipa)(samples, prompt)
    words = [merge_intervals(intervals, "".join(word)) for word, intervals in zip(prompt, aligned, strict=True)]
    phones = [phone for intervals in aligned for phone in intervals]
    alphabet = get_alphabet(locale)
    syllables = derive_syllables(
        phones, classify_sonority([phone.label for phone in phones], alphabet), words, alphabet
    )
    if not syllables:
        raise AlignmentError("the prompt has no vowel")
    return {"words": words, "syllables": syllables, "phones": phones}
