"""Fine-tuning of either tagger on a few minutes of annotated speech."""

import copy
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn

from findsylls import InputError
from findsylls.tagger import AdapterNetwork, LargeHead, LargeNetwork, TaggerHead
from findsylls.tagger.network import MelNetwork
from findsylls.training.corpus import ConcatenatedAudio, Example, split_annotated
from findsylls.training.crops import SPECTRUM_HOP, Crops, CropSampler
from findsylls.training.module import OptimizerOptions, TaggerModule, TrackLoss

_CROP_SIZE, _BATCH_SIZE = 320, 16
_DISTILLATION_WEIGHT = 0.2


def check_trainable(model: Any) -> None:
    is_small = isinstance(model.frontend, MelNetwork) and isinstance(model.cue, TaggerHead)
    is_large = isinstance(model.frontend, AdapterNetwork | LargeNetwork) and isinstance(model.cue, LargeHead)
    if not (is_small or is_large):
        stages = f"frontend={type(model.frontend).__name__} and cue={type(model.cue).__name__}"
        raise InputError(f"Only a tagger can be trained, but this model has {stages}.")
    if is_small and (fitted := [role for role in ("codebook", "transcriber") if getattr(model, role) is not None]):
        raise InputError(
            f"Fine-tuning changes this tagger's features, which would invalidate its {' and '.join(fitted)}. "
            "Fine-tune the tagger alone and then run tokenize and fit-units again, or fine-tune a model that is "
            "based on tagger-large, which keeps its units."
        )


def finetune_model[Model: nn.Module](
    model: Model,
    examples: Sequence[Example],
    steps: int = 300,
    seed: int = 0,
    device: torch.device | str = "cpu",
    **trainer_options: Any,
) -> Model:
    """A fine-tuned copy of a `Syllabifier`, on the CPU. Distillation from the original limits overfitting.

    All of the small tagger changes, so one with a codebook or a transcriber is refused. Of the large one only the cue
    changes, so its embeddings, units and transcriber stay valid.
    """
    check_trainable(model)
    tuned: Any = copy.deepcopy(model).requires_grad_(False).eval().to(device)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        corpus = ConcatenatedAudio.from_examples(part for example in examples for part in split_annotated(example)).to(
            device
        )
        for batch in corpus.iterate_segments(corpus.segments, batch_seconds=60):
            corpus.blend_tracks(batch, tuned.cue(tuned.frontend(batch.waveform, batch.lengths)), _DISTILLATION_WEIGHT)

        if isinstance(tuned.cue, TaggerHead):
            sampler = CropSampler(corpus)
            frontend, learning_rate = tuned.frontend.requires_grad_(), 3e-4
            batches: Iterator[Crops] = (sampler.sample(_BATCH_SIZE, _CROP_SIZE) for _ in count())
        else:
            frontend, learning_rate = None, 6e-4
            batches = _iterate_encoded(_encode_crops(tuned.frontend, corpus, steps), tuned.cue.dropout)
        module = TaggerModule(
            frontend, {"tracks": (1.0, TrackLoss(tuned.cue.requires_grad_()))}, OptimizerOptions(learning_rate)
        )
        options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False} | trainer_options
        device = torch.device(device)
        devices: Any = [device.index] if device.type == "cuda" and device.index is not None else 1
        trainer = Trainer(accelerator=device.type, devices=devices, max_steps=steps, limit_val_batches=0, **options)
        trainer.fit(module.train(), batches)
    return tuned.requires_grad_(False).eval().cpu()


def _encode_crops(frontend: Any, corpus: ConcatenatedAudio, steps: int) -> Crops:
    """Encoding costs more than training, so it covers the audio at most four times, and crops are reused."""
    sampler, batches = CropSampler(corpus, clean_probability=0.5), []
    batch_samples = _BATCH_SIZE * _CROP_SIZE * SPECTRUM_HOP
    for _ in range(max(1, min(4 * len(corpus.audio) // batch_samples, steps // 2))):
        crops = sampler.sample(_BATCH_SIZE, _CROP_SIZE)
        batches.append(crops._replace(inputs=frontend.forward_spectra(crops.inputs, crops.lengths).half()))
    return Crops(*map(torch.cat, zip(*batches, strict=True)))


def _iterate_encoded(crops: Crops, dropout: float) -> Iterator[Crops]:
    while True:
        for rows in torch.randperm(len(crops.inputs), device=crops.inputs.device).split(_BATCH_SIZE):
            batch = Crops(*(field[rows] for field in crops))
            # Whole channels drop out, so that the cue cannot memorize a crop.
            yield batch._replace(inputs=F.dropout1d(batch.inputs.float().mT, dropout).mT)
