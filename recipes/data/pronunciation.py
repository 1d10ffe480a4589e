"""Pronunciations in languages other than English: IPA from eSpeak NG, and the nearest ARPAbet phones."""

import re
import subprocess
import unicodedata
from itertools import groupby

# Common Voice locale -> eSpeak NG voice. Left out although eSpeak has a voice: Arabic, whose text lacks short vowels,
# Japanese, whose kanji eSpeak cannot read, and Maltese, many of whose words eSpeak 1.51 spells out.
_LOCALES = "as ca cs cv cy el eo es et eu fa fi ga-IE hi hu ia id it ka ky lt lv nl or pa-IN pl ro ru sl sv-SE ta tr tt"
VOICES = {locale: locale.split("-")[0] for locale in _LOCALES.split()}
VOICES |= {"zh-CN": "cmn-latn-pinyin", "zh-TW": "cmn-latn-pinyin"}  # the voice cmn reads most characters in English

# Where a voice defines no IPA for a phoneme, eSpeak prints its ASCII mnemonic. Applied in order.
MNEMONICS = {
    "r.": "ɽ",
    "oe": "ø",
    'u"': "ʉ",
    "A": "ɑ",
    "S": "ʃ",
    "Z": "ʒ",
    "N": "ŋ",
    "X": "χ",
    "[": "̪",
    "^": "ʲ",
    ":": "ː",
}
MNEMONICS_BY_VOICE = {
    # ɜ is tone 3.
    "cmn-latn-pinyin": {"ɜ": "", "h": "ʰ", "ts.": "ʈʂ", "s.": "ʂ", "i.": "ɨ", "i̪": "ɨ", "o-": "ɤ", "onɡ": "ʊ_ŋ"},
    # These laterals are not syllabic.
    "lt": {"l̩": "ɫ"},
    "or": {"l̩": "ɭ"},
}

_IPA_LETTERS = """
    AA:aɑɒ AE:æ AH:əɐʌɤɘ AO:ɔo EH:ɛ ER:ɚɜøœ EY:e IH:ɪɨʏ IY:iy UH:ʊɵɯ UW:uʉ
    P:p B:b T:tʈ D:dɖɾɽ K:kqc G:ɡgɣɟɢ F:fɸ V:vβʋ TH:θ DH:ð S:s Z:z SH:ʃʂɕɬ ZH:ʒʐʑ HH:hɦxχçħʔʕ
    M:mɱ N:nɳɲ NG:ŋɴ L:lɫɭ L+Y:ʎ R:rɹɻʁʀ W:w Y:jʝ
"""
ARPABET_BY_LETTER = {
    letter: tuple(phones.split("+"))
    for phones, letters in re.findall(r"(\S+):(\S+)", _IPA_LETTERS)
    for letter in letters
}
# Letter sequences that are one English phone.
ARPABET_BY_DIGRAPH = {
    digraph: (phone,)
    for phone, digraphs in {
        "AY": "aɪ ai ɑɪ ɑi",
        "AW": "aʊ au ɑʊ ɑu",
        "EY": "eɪ ei ɛɪ",
        "OW": "oʊ ou",
        "OY": "oɪ oi ɔɪ",
        "CH": "tʃ tɕ ʈʂ",
        "JH": "dʒ dʑ",
    }.items()
    for digraph in digraphs.split()
}


MARKS = ("Mn", "Lm")  # Unicode categories of diacritics and modifier letters


class AlignmentError(ValueError):
    """A recording that cannot be labelled from its prompt."""


def phonemize_text(text: str, locale: str) -> list[list[str]]:
    """The IPA phones of each word of `text`, without stress or tone."""
    if locale not in VOICES:
        raise AlignmentError(f"no usable eSpeak voice for locale={locale!r}")
    command = ["espeak-ng", "-q", "--ipa", "--sep=_", "--stdin", "-v", VOICES[locale]]
    output = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    if "(" in output:  # a language switch, such as (en)
        raise AlignmentError("eSpeak reads part of the prompt in another language")
    for mnemonic, ipa in (MNEMONICS_BY_VOICE.get(VOICES[locale], {}) | MNEMONICS).items():
        output = output.replace(mnemonic, ipa)
    output = re.sub(r"[ˈˌ\d+`-]", "", output)
    words = [[phone for phone in word.split("_") if get_base_letters(phone)] for word in output.split()]
    return [word for word in words if word]


def get_base_letters(phone: str) -> str:
    """`phone` without diacritics, modifier letters and repeated letters."""
    letters = (letter for letter in unicodedata.normalize("NFD", phone) if unicodedata.category(letter) not in MARKS)
    return "".join(letter for letter, _ in groupby(letters))


def map_to_arpabet(phone: str) -> tuple[str, ...]:
    """The one or more phones of the English acoustic model that are nearest to an IPA phone."""
    letters = get_base_letters(phone.replace("ç", "x"))  # NFD would decompose ç into c
    if letters in ARPABET_BY_DIGRAPH:
        return ARPABET_BY_DIGRAPH[letters]
    if not set(letters) <= ARPABET_BY_LETTER.keys():
        raise AlignmentError(f"no ARPAbet equivalent for phone={phone!r}")
    return tuple(arpabet for letter in letters for arpabet in ARPABET_BY_LETTER[letter])
