"""Conversion of IPA and ARPAbet labels to the normalized letters of `findsylls.ipa`."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from findsylls import InputError
from findsylls.annotations.phones import Alphabet, decode_trigraphs, detect_alphabet, strip_phone_suffixes
from findsylls.ipa import ARPABET_TO_IPA, VOWELS, normalize_ipa

# Diacritics, modifier letters, tone numbers, separators, and the ASCII forms of stress and length.
_IPA_MARKS = re.compile(r"[\u02b0-\u036f\u1d2c-\u1d6a\u1d9b-\u1dff\u2070-\u207f¹²³‿.:'\s-]|(?<=[^\s\d])[0-5]+$")
# IPA symbols, except those that common orthographies use too.
_IPA_ONLY_SYMBOL = re.compile("(?![əɛɔɣɲɓɗɖʋ])[\u0250-\u02b8ˈˌː]")
_MIN_IPA_FRACTION = 0.02  # of the distinct labels; an orthographic corpus may have a few labels in IPA
# Phones that rule out spelling and romanization if a corpus has no others: those would also use c, q, y or digraphs.
_PLAIN_PHONE = re.compile("[abd-pr-xzəɛɔɣɲæðøŋθβ]|a[iu]|ts|dz")


def detect_transcription_alphabet(labels: Collection[str], is_phone_tier: bool) -> Alphabet:
    """The alphabet, ARPAbet or IPA, of the distinct labels of a corpus. Raises `InputError` if it is neither.

    Lower-case spelling is valid IPA too, so IPA needs evidence: a symbol that only IPA has, or separate phones.
    """
    labels = set(map(decode_trigraphs, labels))
    phones = {phone for label in labels for phone in label.split()}
    if not phones:
        raise InputError("there are no labels")
    alphabet = detect_alphabet(phones)
    if alphabet == Alphabet.ARPABET:
        return alphabet
    letters = set(normalize_ipa("".join(phones)))
    has_plain_phones = (is_phone_tier or phones != labels) and all(map(_PLAIN_PHONE.fullmatch, phones))
    has_vowels_and_consonants = letters & set(VOWELS) and letters - set(VOWELS)
    has_ipa_symbols = sum(bool(_IPA_ONLY_SYMBOL.search(phone)) for phone in phones) >= _MIN_IPA_FRACTION * len(phones)
    if has_vowels_and_consonants and (has_plain_phones or has_ipa_symbols):
        return Alphabet.IPA
    raise InputError(f"labels such as {_format_examples(phones)} are not recognizable as IPA or ARPAbet")


def convert_to_letters(labels: Sequence[str], alphabet: Alphabet = Alphabet.IPA) -> str:
    """Join `labels` into one string of normalized letters. Raises `InputError` for a label outside `alphabet`.

    >>> convert_to_letters(["HH EH1 L", "L OW0"], Alphabet.ARPABET), convert_to_letters(["ˈʧaː", "βo"])
    ('hɛloʊ', 'tʃabo')
    """
    convert = _convert_arpabet if alphabet == Alphabet.ARPABET else _convert_ipa
    letters = {label: convert(label) for label in labels}
    if invalid := [label for label, converted in letters.items() if converted is None]:
        name = "ARPAbet" if alphabet == Alphabet.ARPABET else "IPA"
        raise InputError(f"labels such as {_format_examples(invalid)} are not {name}")
    return normalize_ipa("".join(letters[label] or "" for label in labels))


@cache
def _convert_arpabet(label: str) -> str | None:
    phones = [phone for phone in map(strip_phone_suffixes, label.split()) if phone != "epi"]  # TIMIT's short silence
    return "".join(ARPABET_TO_IPA[phone] for phone in phones) if ARPABET_TO_IPA.keys() >= set(phones) else None


@cache
def _convert_ipa(label: str) -> str | None:
    text = decode_trigraphs(label)
    symbols = "".join(_IPA_MARKS.sub("", phone) for phone in text.split())
    return normalize_ipa(text) if all(map(normalize_ipa, symbols)) else None


def _format_examples(labels: Iterable[str]) -> str:
    return ", ".join(repr(unicodedata.normalize("NFC", label)) for label in sorted(labels)[:5])
