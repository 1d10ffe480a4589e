"""Corpus formats, token stores and codebook fitting."""

import itertools
import json
import shutil
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.common import measure_time, print_header, print_row
from benchmarks.speed.workload import COMMAND, Workload, make_batches
from findsylls import SAMPLE_RATE, Syllabifier, load_audio, poolers, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.features import LogMel


def write_formats(corpus: Path, directory: Path) -> dict[str, object]:
    """The clips of `corpus` in each format that `tokenize` reads, by name."""
    import datasets

    paths = sorted(corpus.iterdir())
    durations = [soundfile.info(path).duration for path in paths]
    with (
        soundfile.SoundFile(directory / "concatenated.flac", "w", SAMPLE_RATE, 1) as recording,
        tarfile.open(directory / "shard.tar", "w", dereference=True) as archive,
    ):
        for path in paths:
            recording.write(load_audio(path).numpy())
            archive.add(path, path.name)
    intervals = itertools.pairwise(np.cumsum([0, *durations]))
    manifests = {
        "nemo.jsonl": [
            json.dumps({"audio_filepath": str(path), "duration": duration})
            for path, duration in zip(paths, durations, strict=True)
        ],
        "fairseq.tsv": [str(corpus), *(f"{path.name}\t1" for path in paths)],
        "wav.scp": [f"recording {directory / 'concatenated.flac'}"],
        "segments": [f"u{index} recording {start} {end}" for index, (start, end) in enumerate(intervals)],
    }
    for name, lines in manifests.items():
        (directory / name).write_text("\n".join(lines))
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    dataset = datasets.Dataset.from_dict({"audio": audio}).cast_column("audio", datasets.Audio())
    dataset.to_parquet(directory / "shard.parquet", 100)
    return {
        "a directory": corpus,
        **{name: directory / name for name in ("nemo.jsonl", "fairseq.tsv", "wav.scp", "shard.tar", "shard.parquet")},
        "Hugging Face": dataset,
        "Hugging Face, streaming": dataset.to_iterable_dataset(),
    }


def measure_formats(workload: Workload) -> None:
    """An hour of clips in each format, through `findsylls.tokenize` with `tagger`."""
    corpus, seconds = workload.link_corpus(1)
    model, store = Syllabifier.from_preset(pooler="mean"), workload.directory / "store"
    clip_count = len(list(corpus.iterdir()))

    def write_store(source: object) -> None:
        shutil.rmtree(store, ignore_errors=True)
        assert tokenize(source, store, model).written == clip_count

    sources = write_formats(corpus, workload.directory)
    print_header("Source", "Times real time")
    for name, source in sources.items():
        print_row(name, seconds / measure_time(partial(write_store, source), 9))


class NoisyExcerpts(torch.utils.data.Dataset):
    """Random excerpts of 4 s with added noise, so that no two embeddings are equal."""

    def __init__(self, waveform: np.ndarray, count: int) -> None:
        self.waveform, self.count = waveform, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        rng, length = np.random.default_rng(range(self.count)[index]), 4 * SAMPLE_RATE
        excerpt = self.waveform[rng.integers(len(self.waveform) - length) :][:length]
        return torch.from_numpy(excerpt + 0.003 * rng.standard_normal(length, np.float32))


def write_embedding_store(workload: Workload, pooler: torch.nn.Module, row_count: int) -> Path:
    """A store with the syllables of `paper-sbs`, and embeddings that `pooler` makes from 256 log-mel bands."""
    model = Syllabifier.from_preset("paper-sbs").replace(features=LogMel(bands=256), pooler=pooler)
    store = workload.directory / type(pooler).__name__
    tokenize(NoisyExcerpts(workload.concatenated_clips, row_count), store, model, sample_rate=SAMPLE_RATE)
    return store


def measure_dataset(workload: Workload) -> None:
    """Rows a second from a store of ten hours with 256 channels, on one thread."""

    def read_rows(embeddings: bool, cache_bytes: int, indices: Sequence[int]) -> object:
        return list(map(TokenDataset(store, embeddings, cache_bytes).__getitem__, indices))

    store = write_embedding_store(workload, poolers.MeanPooler(), row_count := workload.scale(9000))
    orders = range(row_count), np.random.default_rng(0).permutation(row_count).tolist()
    print_header("Embeddings", "Cache", "In order", "Shuffled")
    for embeddings, cache_mb in itertools.product((True, False), (256, 0)):
        speeds = (row_count / measure_time(partial(read_rows, embeddings, cache_mb << 20, order)) for order in orders)
        print_row(embeddings, f"{cache_mb} MB", *speeds)


def measure_tokenization(workload: Workload) -> None:
    """All cores. Speeds are times real time, without start-up. The bare loop only decodes and calls the model."""

    def run_bare_loop(model: Syllabifier) -> None:
        for paths in itertools.batched(sorted(corpus.iterdir()), 256):
            for waveform, lengths in make_batches(list(map(load_audio, paths))):
                model(waveform.to(workload.device), lengths)

    torch.set_num_threads(max(workload.thread_count // 2, 1))  # as the command does, leaving cores for decoding
    (small_corpus, small_seconds), (corpus, seconds) = workload.link_corpus(1), workload.link_corpus(10)
    small, large = (f"{duration / 3600:.2g} h" for duration in (small_seconds, seconds))
    print_header(
        *("Preset", f"`trainer.predict`, {large}", "Bare loop", f"3.3.0, {small}"),
        *(f"MB at {small}", f"MB at {large}", "Seconds", "Resumed"),
    )
    for name in ("paper-sbs", "tagger"):
        model, baseline_speed = Syllabifier.from_preset(name, pooler="mean").to(workload.device), None
        bare_speed = seconds / measure_time(partial(run_bare_loop, model), 15)
        trainer_speed = seconds / measure_time(partial(workload.run_trainer, model, corpus), 15)
        if name == "paper-sbs":
            baseline_speed = workload.measure_baseline("embed", small_corpus, convert=lambda time: small_seconds / time)
        (_, small_mb), (first_seconds, large_mb), (resumed_seconds, _) = (
            workload.measure_process(*COMMAND, "tokenize", source, "--preset", name, "--out", f"{name}-{source.name}")
            for source in (small_corpus, corpus, corpus)
        )
        speeds = trainer_speed, bare_speed, baseline_speed
        print_row(f"`{name}`", *speeds, small_mb, large_mb, first_seconds, resumed_seconds)


def measure_kmeans(workload: Workload) -> None:
    """1,000 units on about a million vectors of 768 channels, on all cores."""
    from sklearn.cluster import MiniBatchKMeans

    def compute_inertia(centroids: torch.Tensor) -> float:
        distances = [torch.cdist(block, centroids).amin(1) for block in torch.from_numpy(vectors).split(10_000)]
        return float(torch.cat(distances).square().mean())

    torch.set_num_threads(workload.thread_count)
    store = write_embedding_store(workload, poolers.OnsetNucleusCoda(), workload.scale(82_000))
    unit_count = workload.scale(1000)
    costs = workload.measure_process(*COMMAND, "fit-units", store, "--units", unit_count, "--out", "units")
    centroids = Syllabifier.from_pretrained(workload.directory / "units").codebook.centroids
    dataset = TokenDataset(store)
    vectors = np.concatenate([dataset[index].embeddings for index in range(len(dataset))], dtype=np.float32)
    print_header(f"{unit_count:,} units, {len(vectors):,} vectors", "Seconds", "Peak MB", "Inertia per vector")
    print_row("`findsylls fit-units`, whole process", *costs, compute_inertia(centroids))
    kmeans = MiniBatchKMeans(unit_count, random_state=0)
    seconds = measure_time(lambda: kmeans.fit(vectors))
    inertia = compute_inertia(torch.from_numpy(kmeans.cluster_centers_))
    print_row("MiniBatchKMeans, data already in memory", seconds, None, inertia)
