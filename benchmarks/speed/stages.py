"""Encoders, cues, segmenters and poolers."""

import sys
from functools import partial

import numpy as np
import soundfile
import torch

from benchmarks.common import measure_time, pad_batch, print_header, print_row, run_unbatched_encoder, unbatch_times
from benchmarks.speed.workload import Workload, make_batches, measure_speed
from findsylls import SAMPLE_RATE, Frames, Syllabifier, cues, poolers, segmenters


def measure_untuned_inputs(workload: Workload) -> None:
    """One thread; milliseconds."""
    rng, waveform = np.random.default_rng(1), workload.make_waveform(1265)
    starts, lengths = rng.integers(20_000_000, size=16), rng.integers(16_000, 240_000, 16)
    clips = [waveform[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    paths = [workload.directory / f"untuned{index}.flac" for index in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        soundfile.write(path, clip.numpy(), SAMPLE_RATE)
    print_header("Input", "This package", "3.3.0")
    print_row(
        "`paper-sbs`, 16 clips of 1 to 15 s",
        1000 * measure_time(partial(Syllabifier.from_preset("paper-sbs"), *pad_batch(clips))),
        workload.measure_baseline("paper-sbs", *paths, convert=lambda seconds: 1000 * seconds),
    )

    # Piecewise constant features, with a low norm in one segment of nine, as Sylber has in pauses.
    run_lengths = rng.integers(5, 16, (16, 100))
    centers = rng.normal(size=(16, 100, 768)) * np.where(rng.random((16, 100, 1)) < 1 / 9, 0.02, 0.2)
    values = np.stack([np.repeat(*pair, 0)[:500] for pair in zip(centers, run_lengths, strict=True)])
    values = (values + 0.03 * rng.normal(size=values.shape)).astype(np.float32)
    np.save(features_path := workload.directory / "features.npy", values)
    frames = Frames(torch.from_numpy(values), torch.full([16], 500), 50.0, 0.0)
    print_row(
        "greedy cosine, 16 items of 500 Sylber-like frames",
        1000 * measure_time(partial(segmenters.GreedyCosine(0.8, 2.6), frames)),
        workload.measure_baseline("greedy-cosine", features_path, convert=lambda seconds: 1000 * seconds),
    )


def measure_segmenters(workload: Workload) -> None:
    """One thread; milliseconds for 10 s of the frames of `--encoder`, layer 9."""
    batch_size = workload.scale(8)
    encoder = Syllabifier.from_preset(encoder=workload.options.encoder).frontend
    batch = pad_batch(workload.make_waveform(10 * batch_size).chunk(batch_size))
    frames = encoder(*batch)
    np.save(features_path := workload.directory / "features.npy", frames.values.numpy())
    items = [Frames(values[None], frames.lengths[:1], 50.0, 0.0) for values in frames.values]
    stages = {
        "mincut": segmenters.MinCut(merge_threshold=None),
        "mincut with merging": segmenters.MinCut(),
        "greedy-cosine": segmenters.GreedyCosine(0.8, 2.6),
        "least-squares": segmenters.LeastSquares(),
        **{cue.__name__: cue() for cue in (cues.LocalCosine, cues.FeatSSM, cues.FeatureNorm, cues.Standardize)},
    }

    def to_item_ms(seconds: float) -> float:
        return 1000 * seconds / batch_size

    print_header("Stage", f"In a batch of {batch_size}", "Alone", "3.3.0")
    print_row("the encoder", to_item_ms(measure_time(partial(encoder, *batch))), None, None)
    for name, stage in stages.items():
        has_baseline = name in ("mincut", "greedy-cosine")
        print_row(
            name,
            to_item_ms(measure_time(partial(stage, frames))),
            to_item_ms(measure_time(lambda stage=stage: list(map(stage, items)))),
            workload.measure_baseline(name, features_path, convert=to_item_ms) if has_baseline else None,
        )
    syllables = stages["mincut"](frames)
    for pooler in (poolers.MeanPooler, poolers.MaxPooler, poolers.MedianPooler, poolers.OnsetNucleusCoda):
        print_row(pooler.__name__, to_item_ms(measure_time(partial(pooler(), frames, syllables))), None, None)

    frame_count = workload.scale(30_000)
    setup = "import torch; from findsylls import Frames, segmenters; "
    setup += f"frames = Frames(torch.randn(1, {frame_count}, 768), torch.tensor([{frame_count}]), 50.0, 0.0)"
    _, setup_mb = workload.measure_process(sys.executable, "-c", setup)
    _, total_mb = workload.measure_process(sys.executable, "-c", f"{setup}; segmenters.MinCut()(frames)")
    print(f"\nMinCut on {frame_count / 50:.0f} s of frames adds {total_mb - setup_mb:.0f} MB.")


def measure_encoder(workload: Workload) -> None:
    """Audio to mean-pooled embeddings, by local cosine and peaks. The reference is all of transformers, by clip."""
    import transformers

    is_cuda, name = workload.device.type == "cuda", workload.options.encoder
    clips = sorted(workload.clips[:: 1 if is_cuda else 24], key=len, reverse=True)  # the order of `make_batches`
    batches = make_batches(clips, 600 if is_cuda else 100)
    encoder = transformers.AutoModel.from_pretrained(name).eval().to(workload.device)
    host_model = Syllabifier.from_preset(encoder=name, pooler="mean")

    def run_reference(waveform: torch.Tensor, _: torch.Tensor) -> list[np.ndarray]:
        if host_model.frontend.normalize:
            waveform = (waveform - waveform.mean()) / (waveform.var(correction=0) + 1e-7).sqrt()
        return unbatch_times(run_unbatched_encoder(encoder, host_model, waveform[0]))

    def run_model(model: Syllabifier, waveform: torch.Tensor, lengths: torch.Tensor) -> list[np.ndarray]:
        return unbatch_times(model(waveform.to(workload.device), lengths))

    print_header("Method", "Times real time", "Nuclei shared with the reference")
    single_clips = make_batches(clips, 0)
    expected = [times[:, 1] for batch in single_clips for times in run_reference(*batch)]
    print_row("the reference", measure_speed(run_reference, single_clips), None)
    for precision in ("float32", "bfloat16", "float16") if is_cuda else ("float32", "bfloat16"):
        model = Syllabifier.from_preset(encoder=name, pooler="mean", precision=precision).to(workload.device)
        actual = [times[:, 1] for batch in batches for times in run_model(model, *batch)]
        match_count = sum((np.abs(a[:, None] - b) < 2e-3).sum() for a, b in zip(actual, expected, strict=True))
        share = match_count / max(sum(map(len, actual)), sum(map(len, expected)))
        print_row(precision, measure_speed(partial(run_model, model), batches), f"{share:.1%}")
