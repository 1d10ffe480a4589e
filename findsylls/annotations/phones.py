"""Classification of phone labels in IPA (also as Praat trigraphs), (X-)SAMPA, pinyin, and ARPAbet and its variants."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from enum import Enum, IntEnum
from functools import cache


class Sonority(IntEnum):
    STOP = 1
    FRICATIVE = 2
    NASAL = 3
    LIQUID = 4
    GLIDE = 5
    NUCLEUS = 6


class Alphabet(Enum):
    """`y` is a vowel in IPA and SAMPA, which have no conflicting symbols, and a glide in the other two."""

    IPA = "IPA or SAMPA"
    ARPABET = "ARPAbet"
    PINYIN = "pinyin"


_ARPABET = {
    phone: sonority
    for sonority, phones in {
        Sonority.NUCLEUS: "aa ae ah ao aw ax ax-h axh axr ay eh er ey ih ix iy ow oy uh uw ux el em en eng "
        "aan aen ahn aon awn ayn ehn ern eyn ihn iyn own oyn uhn uwn",  # Buckeye's nasalised vowels
        Sonority.GLIDE: "w y wh",
        Sonority.LIQUID: "l r dx",
        Sonority.NASAL: "m n ng nx",
        Sonority.FRICATIVE: "f v th dh s z sh zh hh hv",
        Sonority.STOP: "p b t d k g q tq ch jh pcl bcl tcl dcl kcl gcl epi",
    }.items()
    for phone in phones.split()
}
_PINYIN_INITIAL = re.compile(r"[bpmfdtnlgkhjqxrzcsyw]|[zcs]h")
_PINYIN_FINAL = re.compile(r"(?:[aeiouvüê]{1,3}(?:ng|n|r)?|i[xyz])([0-5])?")

_LETTERS = {
    letter: sonority
    for sonority, letters in {
        Sonority.NUCLEUS: "aeiouyɑɐɒæɛɜɝɞəɚɘɤɨɪɯɵɔœɶøʉʊʌʏıɩɷᵻᵿɿʅεAEIOUYVQM@{}&1236789",
        Sonority.GLIDE: "jwɥɰʋʍHPW",
        Sonority.LIQUID: "lrɫɭʎʟɹɻɾɽɺʀʁLR45",
        Sonority.NASAL: "mnɱɳɲŋɴNJF",
        Sonority.FRICATIVE: "fvszxhθðʃʒʂʐɕʑçʝɣχħʕɦɸβɬɮɧSZTDCXGBK",
    }.items()
    for letter in letters
}
_SYLLABIC = re.compile("[\u0329\u030d]|=$|^=|\\+sil$")
_NON_SYLLABIC = re.compile(".[\u032f\u0311]|._\\^")
_DIACRITICS = re.compile("[\u0300-\u036f\u203fʰʲʷˠˤː]")  # includes tie bars

# A Praat trigraph is a backslash and two characters.
_SPELLINGS = """
    as=ɑ ab=ɒ at=ɐ ae=æ ef=ɛ er=ɜ kb=ɞ sw=ə sr=ɚ e-=ɘ rh=ɤ i-=ɨ ic=ɪ id=ɿ ir=ʅ mt=ɯ o-=ɵ ct=ɔ oe=œ Oe=ɶ o/=ø u-=ʉ hs=ʊ
    vt=ʌ yc=ʏ ht=ɥ ml=ɰ vs=ʋ wt=ʍ l~=ɫ l.=ɭ yt=ʎ lc=ʟ rt=ɹ r.=ɻ fh=ɾ f.=ɽ rl=ɺ rc=ʀ ri=ʁ mj=ɱ n.=ɳ nj=ɲ ng=ŋ nc=ɴ
    tf=θ te=θ dh=ð sh=ʃ zh=ʒ s.=ʂ z.=ʐ cc=ɕ zc=ʑ c,=ç jc=ʝ gf=ɣ cf=χ h-=ħ 9e=ʕ h^=ɦ ff=ɸ bf=β l-=ɬ lz=ɮ hj=ɧ
    t.=ʈ d.=ɖ j-=ɟ gs=ɡ gc=ɢ ?g=ʔ ts=ts tS=tʃ :f=ː |v=\u0329 nv=\u032f
"""
_TRIGRAPHS = {pair[:2]: pair[3:] for pair in _SPELLINGS.split()}
_TRIGRAPH = re.compile(r"\\(\S\S)")


def detect_alphabet(labels: Collection[str]) -> Alphabet:
    """The alphabet of a set of distinct phone labels. It is reliable if `is_unambiguous(labels)`."""
    has_arpabet_vowel = any(_ARPABET.get(strip_phone_suffixes(label)) == Sonority.NUCLEUS for label in labels)
    if has_arpabet_vowel and matches_alphabet(labels, Alphabet.ARPABET):
        return Alphabet.ARPABET
    has_pinyin_final = any(final[1] or "ng" in final[0] for final in map(_match_pinyin_final, labels) if final)
    return Alphabet.PINYIN if has_pinyin_final and matches_alphabet(labels, Alphabet.PINYIN) else Alphabet.IPA


def is_unambiguous(labels: Collection[str]) -> bool:
    """Whether there are enough distinct labels, or a stress or tone digit, to determine the alphabet."""
    return len(labels) >= 12 or any(re.fullmatch(r"[A-Z]{2}[012]|[a-z]{2,}[1-5]", label) for label in labels)


def matches_alphabet(labels: Collection[str], alphabet: Alphabet) -> bool:
    """Whether nearly all of the distinct `labels` belong to `alphabet`."""
    if alphabet == Alphabet.ARPABET:
        return sum(strip_phone_suffixes(label) not in _ARPABET for label in labels) <= len(labels) / 5
    if alphabet == Alphabet.PINYIN:
        invalid_count = sum(not (_PINYIN_INITIAL.fullmatch(label) or _match_pinyin_final(label)) for label in labels)
        return invalid_count <= len(labels) / 10
    return True


def classify_sonority(
    labels: Sequence[str], alphabet: Alphabet, vowels: Collection[str] | None = None
) -> list[Sonority]:
    """The sonority class of each label. If `vowels` is given, exactly those labels are nuclei."""
    return list(map(_make_classifier(alphabet, None if vowels is None else frozenset(vowels)), labels))


@cache
def strip_phone_suffixes(label: str) -> str:
    """Convert to lower case, and remove a stress digit and Kaldi's word-position suffix."""
    return re.sub(r"[0-2]?(_[bies])?$", "", label.lower())


def decode_trigraphs(label: str) -> str:
    """Convert Praat's backslash trigraphs to Unicode, in NFD form."""

    def decode_match(match: re.Match[str]) -> str:
        base, modifier = match[1][0], match[1][1]
        if match[1] in _TRIGRAPHS:
            return _TRIGRAPHS[match[1]]
        if base in "aeiouy" and modifier in "'`^\"~":  # an accented vowel
            return base
        return "" if match.start() == 0 or modifier in "^v" else match[0]  # a diacritic, or else a SAMPA backslash

    return unicodedata.normalize("NFD", _TRIGRAPH.sub(decode_match, label))


@cache
def _make_classifier(alphabet: Alphabet, vowels: frozenset[str] | None) -> Callable[[str], Sonority]:
    listed = set(map(decode_trigraphs, vowels or ()))

    @cache
    def classify_label(label: str) -> Sonority:
        if vowels is None:
            return _get_sonority(label, alphabet)
        if decode_trigraphs(label) in listed or (alphabet != Alphabet.IPA and label.rstrip("012345") in listed):
            return Sonority.NUCLEUS
        return min(_get_sonority(label, alphabet), Sonority.GLIDE)

    return classify_label


def _match_pinyin_final(label: str) -> re.Match[str] | None:
    return _PINYIN_FINAL.fullmatch(_DIACRITICS.sub("", unicodedata.normalize("NFD", label)))


def _get_sonority(label: str, alphabet: Alphabet) -> Sonority:
    if alphabet == Alphabet.ARPABET:
        return _ARPABET.get(strip_phone_suffixes(label), Sonority.STOP)
    if alphabet == Alphabet.PINYIN:
        return Sonority.NUCLEUS if _match_pinyin_final(label) else Sonority.STOP
    label = decode_trigraphs(label)
    if _SYLLABIC.search(label):
        return Sonority.NUCLEUS
    if label.startswith(("<", "[", "_", "!")) or re.fullmatch(r"\{.+\}", label):  # noises, closures, bursts
        return Sonority.STOP
    letters = _DIACRITICS.sub("", _NON_SYLLABIC.sub("j", label)).lstrip("ˈˌ'\"%ˀⁿᵐᵑ")
    classes = [_LETTERS.get(letter, Sonority.STOP) for letter in letters[:2]] or [Sonority.STOP]
    # A rising diphthong such as `ja` begins with a glide. A digit after a glide is a tone, not a SAMPA vowel.
    is_diphthong = classes == [Sonority.GLIDE, Sonority.NUCLEUS] and not letters[1].isdigit()
    return Sonority.NUCLEUS if is_diphthong else classes[0]
