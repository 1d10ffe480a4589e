"""Envelopes, features and encoders by name."""

from pathlib import Path
from typing import Any

from findsylls import InputError, envelopes, features
from findsylls.encoders import SpeechEncoder, TransformersEncoder
from findsylls.encoders.checkpoints import needs_transformers

ENVELOPES = {
    "rms": envelopes.RMS,
    "lowpass": envelopes.LowPass,
    "hilbert": envelopes.Hilbert,
    "sbs": envelopes.SBS,
    "theta": envelopes.Theta,
    "gammatone": envelopes.Gammatone,
    "periodicity": envelopes.Periodicity,
}
FEATURES = {"mfcc": features.MFCC, "log-mel": features.LogMel}
# name: (hub id, file, block)
CHECKPOINTS = {
    "sylber": ("cheoljun95/sylber", "sylber.ckpt", 9),
    "vg-hubert": ("hjvm/VG-HuBERT", "vg-hubert-syllable.pth", 9),
    "vg-hubert-word": ("hjvm/VG-HuBERT", "vg-hubert-word.pth", 10),
    "sd-hubert": (None, "sdhubert_base.pt", 9),
}


def build_frontend(
    name: str | Path,
    layer: int | None = None,
    precision: str | None = None,
    revision: str | None = None,
    published: str | None = None,
    **options: Any,
) -> Any:
    """Build the frontend `name`: a key of the tables above, or a hub id, directory or file.

    `published` is a key of `CHECKPOINTS`, whose file takes precedence in a directory.
    """
    options |= {"precision": precision} if precision else {}
    if name in ENVELOPES | FEATURES:
        if "attention_layer" in options:
            raise InputError(f"CLS attention needs an encoder with a CLS token, such as VG-HuBERT; {name} has none.")
        if precision or (layer is not None and not published):
            raise InputError(f"{name} is not a speech encoder, so it has no layer or precision.")
        return (ENVELOPES | FEATURES)[str(name)]()
    filename, block = None, 9
    if name in CHECKPOINTS:
        source, filename, block = CHECKPOINTS[str(name)]
        if source is None:
            raise InputError(f"{name} is not on the hub: get {filename} from its authors, and pass it as --encoder.")
        name = source
    elif published and Path(name, CHECKPOINTS[published][1]).is_file():
        filename = CHECKPOINTS[published][1]
    elif needs_transformers(name, revision):
        if options.keys() - {"precision"}:
            raise InputError(f"{name} cannot replace this preset's encoder; choose a cue or segmenter for it.")
        return TransformersEncoder.from_pretrained(name, layer, revision, **options)
    return SpeechEncoder.from_pretrained(name, block if layer is None else layer, filename, revision, **options)
