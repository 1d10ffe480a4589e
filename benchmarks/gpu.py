"""Times real time on an accelerator, from memory. It needs no network, no corpus and no audio decoder.

The last column is the share of syllables whose times are within 2 ms of the CPU's.
An encoder that is not in the hub's cache gets random weights, which cost the same time.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from benchmarks.common import compute_agreement, measure_time, print_header, print_row, run_unbatched_encoder
from findsylls import SAMPLE_RATE, Syllabifier
from findsylls.data.item import AudioItem
from findsylls.encoders import TransformersEncoder
from findsylls.inference.loop import run_inference
from findsylls.io.download import DownloadError
from findsylls.model.config import build_stage, get_stage_classes
from findsylls.model.serialization import load_stage, read_config

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
SPEECH = np.load(Path(__file__).parents[1] / "tests" / "speech.npy") / np.float32(32_768)


def predict_times(model: Syllabifier, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run the package's inference loop, with its chunking and batching."""
    return [result.times for result in run_inference(model, [AudioItem("clip", clip) for clip in clips])]


def build_units_with_random_encoder() -> Syllabifier:
    config = read_config(CHECKPOINTS / "tagger-large")
    model = build_stage(config, get_stage_classes((Syllabifier,)))
    model.load_state_dict(safetensors.torch.load_file(CHECKPOINTS / "tagger-large" / "model.safetensors"), strict=False)
    encoder_config = config["frontend"]["encoder"]
    whisper_config = transformers.AutoConfig.for_model(**encoder_config["config"] | {"decoder_layers": 0})
    encoder = TransformersEncoder.from_pretrained(transformers.WhisperModel(whisper_config), encoder_config["layers"])
    model.frontend.encoder.load_state_dict(encoder.state_dict())
    pooler, codebook = (load_stage(CHECKPOINTS / "units" / role) for role in ("pooler", "codebook"))
    codebook.source = None  # its fingerprint is of the published encoder
    return model.replace(pooler=pooler, codebook=codebook).requires_grad_(False).eval()


def get_total_seconds(clips: Sequence[np.ndarray]) -> float:
    return sum(map(len, clips)) / SAMPLE_RATE


def measure_speed(model: Syllabifier, clips: Sequence[np.ndarray]) -> float:
    return get_total_seconds(clips) / measure_time(partial(predict_times, model, clips), 10)


def measure_model(label: str, model: Syllabifier, clips: Sequence[np.ndarray], device: torch.device) -> None:
    expected = predict_times(model, clips[: 16 if len(clips) > 2 else 1])
    actual = predict_times(model.to(device), clips)[: len(expected)]  # also the warm-up
    batch = torch.from_numpy(SPEECH[: 10 * SAMPLE_RATE]).repeat(max(len(clips) // 25, 1), 1).to(device)
    batch_speed = batch.numel() / SAMPLE_RATE / measure_time(torch.inference_mode()(partial(model, batch)))
    print_row(label, measure_speed(model, clips), batch_speed, f"{compute_agreement(expected, actual, 0.002):.1%}")


@torch.no_grad()
def measure_wav2vec2(clips: Sequence[np.ndarray], device: torch.device) -> None:
    encoder = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).eval()
    with tempfile.TemporaryDirectory() as directory:
        encoder.save_pretrained(directory)
        for precision in ("float32", "float16") if device.type == "cuda" else ("float32",):
            model = Syllabifier.from_preset(encoder=directory, pooler="mean", precision=precision).to(device)
            print_row(f"wav2vec2-base's network, {precision}", measure_speed(model, clips), None, None)
    encoder.to(device)
    seconds = measure_time(
        lambda: [run_unbatched_encoder(encoder, model, torch.from_numpy(clip)) for clip in clips], 10
    )
    print_row("the same, all layers, clip by clip", get_total_seconds(clips) / seconds, None, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--minutes", type=float, default=600, help="of audio for small models; a tenth for the others")
    args = parser.parse_args()
    device, rng = args.device, np.random.default_rng(0)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"with torch {torch.__version__}\n")
    lengths = rng.integers(32_000, 160_000, max(10, round(args.minutes * 10)))
    starts = rng.integers(38_000, size=len(lengths))
    clips = [SPEECH[start : start + length] for start, length in zip(starts, lengths, strict=True)]

    print_header("Model", "From clips", "From a batch on the device", "Same as the CPU")
    for name in ("tagger", "sbs", "theta"):
        measure_model(f"`{name}`", Syllabifier.from_preset(name), clips, device)
    recording = np.tile(SPEECH, max(1, int(args.minutes / 2)))
    label = f"`tagger`, recordings of {get_total_seconds([recording]) / 60:.0f} minutes"
    measure_model(label, Syllabifier.from_preset(), [recording] * 2, device)
    try:
        label, model = "`units`", Syllabifier.from_preset("units")
    except DownloadError:
        label, model = "`units`, with a random encoder", build_units_with_random_encoder()
    measure_model(label, model, clips[::10], device)
    measure_wav2vec2(clips[::10], device)


if __name__ == "__main__":
    main()
