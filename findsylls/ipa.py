"""The IPA letters that the models transcribe, and the normalization of phone labels to them."""

import unicodedata
from itertools import groupby

VOWELS = "aɑæəɔɛɚeɪioʊuyøɨ"
CONSONANTS = "bdðfɡhklmnŋpɹsʃtθvwjzʒxɣrɾɲʎʔ"

# Each letter, followed by the rarer letters that merge into it.
_MERGES = """
    əʌɐɜɘɤɞ ɚɝ ɔɒ ɨɯᵻɿʅ uʉ øœɵɶ yʏ ʊᵿ
    bβɓ dɖɗ fɸ ɡgɟɢɠ hɦħ kqc lɭɫɬɮʟ mɱ nɳ ŋɴ ɹɻ ʃɕʂɧ tʈ vʋ wʍɰ jʝɥ ʒʑʐ xχ ɣʁ rʀ ɾɽɺ ʔʕ
"""
_LETTER_OF = {letter: letter for letter in VOWELS + CONSONANTS}
_LETTER_OF |= {rare: group[0] for group in _MERGES.split() for rare in group[1:]}
_LIGATURES = str.maketrans({"ʦ": "ts", "ʣ": "dz", "ʧ": "tʃ", "ʤ": "dʒ", "ʨ": "tɕ", "ʥ": "dʑ"})

_ARPABET = """
    aa=ɑ ae=æ ah=ə ao=ɔ aw=aʊ ax=ə ax-h=ə axh=ə axr=ɚ ay=aɪ eh=ɛ er=ɚ ey=eɪ ih=ɪ ix=ɨ iy=i ow=oʊ oy=ɔɪ uh=ʊ uw=u ux=u
    el=l em=m en=n eng=ŋ b=b ch=tʃ d=d dh=ð dx=ɾ f=f g=ɡ hh=h hv=h jh=dʒ k=k l=l m=m n=n ng=ŋ nx=n p=p q=ʔ r=ɹ s=s sh=ʃ
    t=t th=θ tq=ʔ v=v w=w wh=w y=j z=z zh=ʒ bcl=b dcl=d gcl=ɡ kcl=k pcl=p tcl=t
    aan=ɑ aen=æ ahn=ə aon=ɔ awn=aʊ ayn=aɪ ehn=ɛ ern=ɚ eyn=eɪ ihn=ɪ iyn=i own=oʊ oyn=ɔɪ uhn=ʊ uwn=u
"""
# The keys are in lower case, without stress digits.
ARPABET_TO_IPA = dict(pair.split("=") for pair in _ARPABET.split())


def normalize_ipa(text: str) -> str:
    """Keep only `VOWELS` and `CONSONANTS`: merge rare letters, and remove diacritics, length marks and doubled letters.

    >>> normalize_ipa("ˈtʃɛl.la ʌ̃ːç")
    'tʃɛlaəx'
    """
    # NFD would split ç, a fricative, into the stop c and a cedilla.
    characters = unicodedata.normalize(
        "NFD", unicodedata.normalize("NFC", text).replace("ç", "x").translate(_LIGATURES)
    )
    return "".join(letter for letter, _ in groupby(filter(None, map(_LETTER_OF.get, characters))))


def decode_letters(code_points: list[list[int]]) -> list[str]:
    """One string for each zero-padded row of Unicode code points.

    >>> decode_letters([[112, 97, 0], [601, 0, 0]])
    ['pa', 'ə']
    """
    return ["".join(map(chr, filter(None, row))) for row in code_points]
