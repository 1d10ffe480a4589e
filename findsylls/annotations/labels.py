"""The meaning of a label, which depends on the kind of its tier: speech, a pause, or untranscribed speech."""

import re
from enum import Enum, StrEnum, auto
from functools import lru_cache


class TierKind(StrEnum):
    """What one interval of a tier is."""

    PHONES = auto()
    SYLLABLES = auto()
    WORDS = auto()
    UTTERANCES = auto()
    TURNS = auto()  # each label is the name of a speaker


class LabelType(Enum):
    SPEECH = auto()
    NON_SPEECH = auto()  # a pause, or an event such as laughter
    UNTRANSCRIBED = auto()  # speech with unknown content, such as an aligner's out-of-vocabulary word
    OTHER_SPEAKER = auto()  # such as Buckeye's interviewer


_PAUSE = re.compile(r"|#|_|h#|\[?(sil|sp|pau|vocnoise|[be]_trans)\]?")
_NON_SPEECH_WORD = re.compile(r"\[?(silent|silence|noise|laugh|laughter)\]?")  # on a word tier, these are words
_NON_SPEECH_PHONE = re.compile(r"br|cg|lg|ls|ns")  # P2FA and FAVE
_UNTRANSCRIBED = re.compile(r"spn(_[bies])?|_unknown|[<{\[](unk|unknown[^ ]*|bracketed)[>}\]]|xxx|\(\(\s*\)\)")
_OTHER_SPEAKER = re.compile(r"[<{\[](iver|exclude)[^ ]*[>}\]]|iver")
# Brackets and `&=` mark events in CHAT, conversation analysis and aligner output. Between square brackets or single
# parentheses, a phone or a syllable may be phonetic notation.
_SYMBOL_EVENT = re.compile(r"\{[^{}]+\}|<[^<>]+>|\(\([^()]+\)\)|\([\d.:]+\)|&=\S+")
_TEXT_EVENT = re.compile(rf"{_SYMBOL_EVENT.pattern}|\[[^\[\]]+\]|\([^()]+\)|\*[^*]+\*")
_TAGGED_WORD = re.compile(r"[<\[](laugh|laughter|noise|hes|ext|cutoff|error)-\w")  # Buckeye and Switchboard
_PUNCTUATION = " \t\n.,;:!-–—…/|+*#_"


@lru_cache(1 << 16)
def classify_label(label: str, kind: TierKind) -> LabelType:
    """
    >>> [classify_label(label, TierKind.WORDS).name for label in ("noise", "{NS}", "<unk>")]
    ['SPEECH', 'NON_SPEECH', 'UNTRANSCRIBED']
    """
    text = label.strip().lower().replace("\\", "")
    if _OTHER_SPEAKER.fullmatch(text):
        return LabelType.OTHER_SPEAKER
    if _UNTRANSCRIBED.fullmatch(text) or label.strip() == "UNKNOWN":
        return LabelType.UNTRANSCRIBED
    return LabelType.NON_SPEECH if _is_non_speech(text, kind) else LabelType.SPEECH


def _is_non_speech(text: str, kind: TierKind) -> bool:
    if _PAUSE.fullmatch(text) or (kind != TierKind.WORDS and _NON_SPEECH_WORD.fullmatch(text)):
        return True
    if kind == TierKind.PHONES and _NON_SPEECH_PHONE.fullmatch(text):
        return True
    if kind in (TierKind.PHONES, TierKind.SYLLABLES):
        return bool(_SYMBOL_EVENT.fullmatch(text))
    remainder, event_count = _TEXT_EVENT.subn("", text)
    # Punctuation alone is no word, but it may mark an utterance that was not transcribed.
    is_empty = not remainder.strip(_PUNCTUATION) and (event_count > 0 or kind == TierKind.WORDS)
    return is_empty and not _TAGGED_WORD.search(text)
