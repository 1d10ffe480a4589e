import csv
import re
import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from findsylls import Frames, Syllabifier, load_audio
from findsylls.codebook.kmeans import fit_codebook
from findsylls.encoders import TransformersEncoder
from findsylls.presets.recombine import add_pooler
from findsylls.tagger import AdapterNetwork, LargeHead, LargeNetwork, SyllableEmbedding, TagDecoder

UNVERIFIED_FAMILIES = ("sylber", "vg-hubert", "zerosyl", "sd-hubert", "s5-hubert")


def get_times(syllables, item=0):
    """(syllable, 3) start, nucleus and end."""
    return torch.stack(syllables[:3], 2)[item, : syllables.counts[item]].cpu().double().numpy()


def compute_agreement(first, second, tolerance):
    """The fraction of syllables with a counterpart whose start, nucleus and end are within `tolerance`."""
    close = np.abs(first[:, None] - second).max(2) <= tolerance
    return close.any(1).sum() / max(len(first), len(second))


def pad_batch(rows, padding_value=float("nan")):
    rows = [torch.as_tensor(row, dtype=torch.float32) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(rows, True, padding_value), torch.tensor([len(row) for row in rows])


def make_frames(rows, rate=50.0, offset=0.0):
    values, lengths = pad_batch(rows)
    return Frames(values if values.dim() == 3 else values[..., None], lengths, rate, offset)


def make_block_features(random, size, channels=12, silence=0.15, noise=0.35):
    """Sylber-like features: piecewise constant with a norm near 6, and a low norm in silence."""
    rows = [np.zeros((0, channels))]
    while sum(map(len, rows)) < size:
        center = random.normal(size=channels)
        block = center + noise * random.normal(size=(random.integers(1, 16), channels))
        rows.append(block * (0.3 if random.random() < silence else 6) / np.linalg.norm(center))
    return np.concatenate(rows)[:size].astype(np.float32)


def build_preset(name, tiny, **changes):
    """Build any preset. Those that need a download get small random weights in the same layout."""
    if name in ("tagger-large", "units"):
        model = build_tiny_large_tagger(tiny)
        return add_pooler(model, changes["pooler"]) if name == "tagger-large" else model
    if family := next((family for family in UNVERIFIED_FAMILIES if family in name), None):
        changes["encoder"] = tiny[family][0]
    return Syllabifier.from_preset(name, **changes)


def load_released_tagger():
    """The default model of release 0.1.0."""
    return Syllabifier.from_pretrained(Path(__file__).parent / "released" / "tagger-store" / "__run__" / "model")


def build_tiny_large_tagger(tiny, window=12.0):
    """The stages of `units` on a random Whisper. The head outputs the small tagger's tracks, slightly perturbed."""
    small = load_released_tagger()
    network = LargeNetwork(
        TransformersEncoder.from_pretrained(tiny["whisper"][0], (1, 2), window=window), small.frontend
    )
    head = LargeHead(network.channels, 128, (1, 4)).requires_grad_(False)
    for weight in head.parameters():
        weight *= 0.1
    head.inlet.weight[:, -128:] += torch.eye(128)
    head.norm.weight.fill_(float(small.frontend.norm.weight.square().mean().sqrt()))
    for name in ("weight", "bias"):
        tracks = getattr(small.cue.linear, name)
        getattr(head.out.linear, name).copy_(tracks[[0, 1, 2, 0, 3, 4, 5, 3]])  # the vowel track copies the nucleus
    model = Syllabifier(network, TagDecoder(reach=3.0, chains=True), head, SyllableEmbedding(0, 160, 32, 16))
    return model.requires_grad_(False).eval()


def make_adapter_network(tiny, window=12.0):
    """An `AdapterNetwork` on a random Whisper, with adapters that are not the identity."""
    encoder = TransformersEncoder.from_pretrained(tiny["whisper"][0], (1, 2), window=window)
    network = AdapterNetwork(encoder, channels=16, rank=4).requires_grad_(False).eval()
    for adapter in network.adapters:
        adapter.up.weight.normal_(std=0.1)
    return network


def assert_equal(actual, expected, **tolerances):
    for name in expected._fields:
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), **tolerances)


def add_codebook(model, speech, **options):
    out = model(speech[:192_000].view(12, -1))  # random weights may find only one syllable in an item
    vectors = out.embeddings[out.mask]
    return model.replace(codebook=fit_codebook(lambda: [vectors], 6, source=model.get_embedding_source(), **options))


def write_textgrid(path, end=None, start=0.0, **tiers):
    """Each tier is a list of (start, end, label) or of (time, label)."""
    from praatio import textgrid

    end = end or max(entry[-2] for entries in tiers.values() for entry in entries) + 0.2
    text_grid = textgrid.Textgrid(start, end)
    for name, entries in tiers.items():
        tier_class = textgrid.PointTier if entries and len(entries[0]) == 2 else textgrid.IntervalTier
        text_grid.addTier(tier_class(name, entries, start, end))
    path.parent.mkdir(parents=True, exist_ok=True)
    text_grid.save(str(path), "long_textgrid", True)
    return path


def make_consecutive_intervals(labels, step=0.1):
    return [(round(step * k, 6), round(step * (k + 1), 6), label) for k, label in enumerate(labels, 1)]


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.01)


def assert_store_matches(store, directory, preset="sbs"):
    """The store has exactly one row for each WAV file in `directory`, with the preset's output."""
    from findsylls.corpus.dataset import TokenDataset

    model, dataset = Syllabifier.from_preset(preset, pooler="mean"), TokenDataset(store)
    assert sorted(row.file for row in dataset) == sorted(map(str, directory.glob("*.wav")))
    for row in dataset:
        expected = model(load_audio(row.file))
        np.testing.assert_allclose(row.times, get_times(expected), atol=1e-3)
        np.testing.assert_allclose(row.embeddings, expected.embeddings[0], atol=2e-2)


def run_examples(page, cli, capsys, tiny):
    """Run a page's Python blocks and `findsylls` commands in order. An `output` block is the expected stdout."""
    namespace = {"__name__": "example"}
    page = page.replace("facebook/wav2vec2-base-960h", str(tiny["wav2vec2"][0]))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            capsys.readouterr()
            exec(code, namespace)
        elif language == "output":
            assert capsys.readouterr().out == code
        for command in re.findall(r"^findsylls (.*)", code, re.MULTILINE) if language == "sh" else []:
            if re.match("evaluate .* grids", command):  # stands for the user's manual corrections
                shutil.copytree("recordings", "grids", ignore=shutil.ignore_patterns("*.wav"), dirs_exist_ok=True)
            extra_arguments = ["--steps", "2"] if command.startswith("finetune") else []
            status, _, err = cli(*shlex.split(command, comments=True), *extra_arguments)
            assert status == 0, (command, err)
