"""Whole models on one thread, with audio in memory."""

import time
from functools import partial

import numpy as np
import torch

from benchmarks.common import format_f1_scores, load_model, pad_batch, print_header, print_row
from benchmarks.speed.workload import Workload, get_total_seconds, make_batches, measure_speed
from findsylls import SAMPLE_RATE, Streams, Syllabifier, evaluate

BASELINE_PRESETS = ("paper-sbs", "paper-theta", "paper-mermelstein", "paper-xie-niyogi", "paper-zhang-glass")


def compare_models(workload: Workload) -> None:
    """One thread; times real time in CPU time. Models alternate on each batch, so other load affects them equally."""
    names, clips = workload.options.models, workload.clips[::16]
    models = [load_model(name) for name in names]
    inputs = {
        "batches": make_batches(clips, 30),
        "single clips": make_batches(clips[::2], 0),
        "one recording": [pad_batch([workload.make_waveform(workload.scale(60))])],
    }
    print_header("Input", "Model", "Times real time", "Relative to the first")
    for label, batches in inputs.items():
        durations = np.zeros((3, len(batches), len(models)))
        for repeat, batch_index, model_index in np.ndindex(durations.shape):
            start = time.process_time()
            models[model_index](*batches[batch_index])
            durations[repeat, batch_index, model_index] = time.process_time() - start
        speeds = get_total_seconds(batches) / durations.min(0).sum(0)
        for name, speed in zip(names, speeds, strict=True):
            print_row(label, f"`{name}`", speed, speed / speeds[0])


def measure_presets(workload: Workload) -> None:
    """One thread; times real time."""

    def score(*model: Syllabifier, **options: object) -> str:
        return format_f1_scores(evaluate(workload.paths, *model, resamples=0, **options).to_dict()["mean_of_sets"])

    print_header("Preset", "F1", "Batched", "Clip by clip", "3.3.0: F1", "3.3.0")
    for name in ("tagger", "sbs", "theta", *BASELINE_PRESETS, "paper-de-jong-wempe"):
        model, baseline = Syllabifier.from_preset(name), [None, None]
        speeds = [measure_speed(model, make_batches(workload.clips, seconds)) for seconds in (100, 0)]
        if name in BASELINE_PRESETS and workload.options.baseline:
            speed = workload.measure_baseline(name, *workload.paths, convert=lambda seconds: workload.seconds / seconds)
            baseline = [score(predictions=workload.directory / "predictions.csv"), speed]
        print_row(f"`{name}`", score(model), *speeds, *baseline)


def measure_large_model(workload: Workload) -> None:
    """One thread; times real time. The reference is all of `--encoder` in transformers, clip by clip."""
    import transformers

    single_clips, batches = make_batches(workload.clips[::10], 0), make_batches(workload.clips)[::5]
    recording = [pad_batch([workload.make_waveform(seconds := workload.scale(120))])]
    encoder = transformers.AutoModel.from_pretrained(workload.options.encoder).eval()
    reference_speed = measure_speed(lambda waveform, _: encoder(waveform), single_clips)
    print_header("Model", "Batched", "Over the reference", "Clip by clip", f"One recording of {seconds} s")
    print_row("the reference", None, None, reference_speed, None)
    for precision in ("float32", "bfloat16") if torch.cpu._is_avx512_bf16_supported() else ("float32",):
        model = Syllabifier.from_preset("units", precision=precision)
        speed = measure_speed(model, batches, 15)
        other_speeds = measure_speed(model, single_clips), measure_speed(model, recording)
        print_row(f"`units`, {precision}", speed, speed / reference_speed, *other_speeds)


def measure_exported_models(workload: Workload) -> None:
    """One thread; times real time."""
    import onnxruntime

    from findsylls.export import export

    def run_session(session: onnxruntime.InferenceSession, waveform: torch.Tensor, lengths: torch.Tensor) -> object:
        return session.run(None, {"waveform": waveform.numpy(), "lengths": lengths.numpy()})

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    print_header("Preset", "Form", "1 s", "10 s", "Batched")
    for name, stride in (("tagger", 1), ("units", 10)):
        model = Syllabifier.from_preset(name)
        inputs = [[pad_batch([workload.make_waveform(seconds)])] for seconds in (1, 10)]
        inputs.append(make_batches(workload.clips)[::stride])
        paths = {suffix: workload.directory / f"{name}.{suffix}" for suffix in ("pt", "pt2", "onnx")}
        for path in paths.values():
            export(model, path)
        forms = {
            "eager": model,
            "TorchScript": torch.jit.load(paths["pt"]),
            "`.pt2`": torch.export.load(paths["pt2"]).module(),
            "ONNX": partial(run_session, onnxruntime.InferenceSession(paths["onnx"], session_options)),
        }
        for label, form in forms.items():
            print_row(f"`{name}`", label, *(measure_speed(form, batches) for batches in inputs))


def measure_streaming(workload: Workload) -> None:
    """`tagger` with pushes of 20 ms, on one thread."""
    print_header("Streams", "Step", "Times real time", "Mean delay after a syllable's end", "95th percentile")
    model = Syllabifier.from_preset()
    for stream_count, step, full_seconds in ((1, 0.08, 120), (32, 0.08, 30), (32, 0.32, 30)):
        seconds = max(4, workload.scale(full_seconds))
        chunks = workload.make_waveform(stream_count * seconds).numpy().reshape(stream_count, -1, SAMPLE_RATE // 50)
        streams, delays, start = Streams(model, step), [], time.perf_counter()
        for index in range(chunks.shape[1]):
            for syllables in streams.push(dict(enumerate(chunks[:, index]))).values():
                delays += (0.02 * (index + 1) - syllables.end[0]).tolist()
        speed = stream_count * seconds / (time.perf_counter() - start)
        print_row(stream_count, step, speed, np.mean(delays), np.quantile(delays, 0.95))
