"""The command line and the procedure of every recipe: label with a teacher, train, and search the decoder."""

import argparse
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from findsylls import Syllabifier
from findsylls.poolers import MeanPooler
from findsylls.tagger import CTCTranscriber, SyllableEmbedding
from findsylls.training.crops import Crops, CropSampler
from findsylls.training.module import OptimizerOptions, TaggerModule, TrackLoss
from recipes.common.corpus import Corpus, CorpusPaths, load_background_sounds, load_corpus
from recipes.common.decoder_search import search_decoder
from recipes.common.distillation import distill
from recipes.common.losses import EmbeddingLoss, FeatureLoss, LetterLoss

Config = dict[str, Any]
_BATCHES_PER_DRAW = 4  # augmenting several batches at once launches fewer kernels


@dataclass(frozen=True)
class Run:
    config: Config
    paths: CorpusPaths
    teacher: Path | None
    output_directory: Path
    device: torch.device


def parse_run(config_path: Path, description: str | None) -> Run:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="holds train/, unlabelled/ and noise/")
    parser.add_argument("--aligned", type=Path, required=True, help="the output of recipes.data.align")
    parser.add_argument("--sounds", type=Path, required=True, help="the output of recipes.data.sounds")
    parser.add_argument("--cache", type=Path, required=True, help="for the prepared corpus, which all recipes share")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints, logs and model/; a run here resumes")
    parser.add_argument("--teacher", type=Path, help="a saved model; without one, unlabelled recordings are not used")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--set", nargs="+", default=[], metavar="TABLE.KEY=VALUE", help="override the config, in TOML")
    arguments = parser.parse_args()

    config = tomllib.loads(config_path.read_text(encoding="utf-8"))
    for table, overrides in tomllib.loads("\n".join(arguments.set)).items():
        if not isinstance(overrides, dict) or not overrides.keys() <= config.get(table, {}).keys():
            parser.error(f"--set {table}={overrides}: {config_path} has no such table or key.")
        config[table] |= overrides
    seed_everything(config["training"]["seed"], verbose=False)
    torch.set_float32_matmul_precision("high")
    paths = CorpusPaths(*(getattr(arguments, name).resolve() for name in ("corpus", "aligned", "sounds", "cache")))
    return Run(config, paths, arguments.teacher, arguments.out, arguments.device)


def train_tagger(run: Run, build_model: Callable[[Config], Syllabifier]) -> None:
    """Write `trained/`, unless it exists, and then `model/`, which has the best decoder."""
    config, trained_directory = run.config, run.output_directory / "trained"
    if not trained_directory.exists():
        model = build_model(config)
        corpus = load_corpus(run.paths, ["labelled", *["unlabelled"] * bool(run.teacher), "validation"], run.device)
        fit(run, model.frontend, _build_losses(run, model, corpus), corpus)
        model.save_pretrained(trained_directory)
    model = Syllabifier.from_pretrained(trained_directory).to(run.device)
    if candidates := config.get("search"):
        corpus = load_corpus(run.paths, ["validation"], run.device)
        model = model.replace(segmenter=search_decoder(model, corpus, config["decoder"], candidates))
    model.save_pretrained(run.output_directory / "model")


def fit(run: Run, frontend: nn.Module, losses: Mapping[str, tuple[float, nn.Module]], corpus: Corpus) -> None:
    """Train, from the last checkpoint in the output directory if there is one."""
    settings, validation = run.config["training"], corpus.splits["validation"]
    sounds, segments = load_background_sounds(run.paths, run.device), corpus.audio.segments
    sampler = CropSampler(
        corpus.audio, segments[: validation.start], sounds, settings["clean_probability"], settings["lookahead"]
    )
    validation_sampler = CropSampler(corpus.audio, segments[validation], clean_probability=1.0)
    validation_batches = [
        validation_sampler.sample(max(1, settings["batch_spectra"] // size), size, True) for size in (160, 480, 800)
    ]

    interval = max(1, settings["steps"] // 10)
    checkpoint = ModelCheckpoint(
        run.output_directory, "last", every_n_train_steps=interval, enable_version_counter=False
    )
    checkpoint_path = run.output_directory / "last.ckpt"
    trainer = Trainer(
        accelerator=run.device.type,
        devices=1 if run.device.index is None else [run.device.index],
        precision="bf16-mixed" if run.device.type == "cuda" else "32-true",
        max_steps=settings["steps"],
        gradient_clip_val=1.0,
        val_check_interval=interval,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=CSVLogger(run.output_directory, "logs"),
        callbacks=[checkpoint, LambdaCallback(on_validation_end=_print_progress)],
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    module = TaggerModule(frontend, losses, OptimizerOptions(**run.config["optimizer"])).train()
    batches = _iterate_batches(sampler, run.config, trainer)
    trainer.fit(
        module,
        batches,
        DataLoader(validation_batches, None),
        ckpt_path=checkpoint_path if checkpoint_path.exists() else None,
    )
    module.eval()


def _print_progress(trainer: Trainer, _module: TaggerModule) -> None:
    losses = ", ".join(f"{name} {value:.4f}" for name, value in sorted(trainer.callback_metrics.items()))
    print(f"{time.strftime('%X')} step {trainer.global_step} of {trainer.max_steps}: {losses}", flush=True)


def _build_losses(run: Run, model: Syllabifier, corpus: Corpus) -> dict[str, tuple[float, nn.Module]]:
    """A model without a transcriber trains an auxiliary one, and learns embeddings that are the means of its frames."""
    channels, losses = model.frontend.channels, {}
    if run.teacher is not None:
        teacher = Syllabifier.from_pretrained(run.teacher).to(run.device)
        features = distill(corpus, teacher, run.config["training"]["distillation_weight"], ["unlabelled"])
        losses["features"] = FeatureLoss(channels, features)
    losses["tracks"] = TrackLoss(model.cue)
    losses["letters"] = LetterLoss(model.transcriber or CTCTranscriber(channels), corpus.transcripts)
    pooler = MeanPooler() if model.transcriber is None else SyllableEmbedding(0, channels, channels=channels)
    losses["embeddings"] = EmbeddingLoss(pooler, corpus.transcripts, channels)
    return {name: (run.config["losses"][name], loss) for name, loss in losses.items()}


def _iterate_batches(sampler: CropSampler, config: Config, trainer: Trainer) -> Iterator[Crops]:
    """Each draw has one of the configured shapes. The batches of several draws are shuffled together."""
    torch.manual_seed(config["training"]["seed"] + trainer.global_step)  # a resumed run must not repeat its batches
    shapes = config["crops"]["shapes"]
    weights = torch.tensor([shape["weight"] for shape in shapes])
    while True:
        batches = []
        for index in weights.multinomial(len(shapes), replacement=True).tolist():
            size = shapes[index]["spectra"]
            count = _BATCHES_PER_DRAW * max(1, config["training"]["batch_spectra"] // size)
            crops = sampler.sample(count, size, shapes[index]["isolated"])
            batches += [Crops(*(field[k::_BATCHES_PER_DRAW] for field in crops)) for k in range(_BATCHES_PER_DRAW)]
        yield from (batches[index] for index in torch.randperm(len(batches)))
