"""Fitting and importing codebooks."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import SAMPLE
from helpers import write_textgrid
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import adjusted_rand_score

from findsylls import Syllabifier, Syllables
from findsylls.codebook.kmeans import fit_codebook
from findsylls.codebook.lookup import find_nearest_centroid
from findsylls.corpus.dataset import TokenDataset


def test_published_codebooks_are_imported(cli, tagger, speech, tmp_path):
    vectors = Syllabifier.from_preset(pooler="mean")(speech).embeddings[0, :6]
    np.save(tmp_path / "centroids.npy", 5 * vectors.numpy())
    np.save(tmp_path / "merge.npy", [0, 0, 1, 2, 2, 3])
    torch.save(torch.tensor([False, False, True, False, False, False]), tmp_path / "silences.pt")
    arguments = ["import-units", tmp_path / "centroids.npy", "--spherical", "--out", tmp_path / "model"]
    assert "128 channels, and the model's embeddings 13" in cli(*arguments, "--preset", "sbs")[2]
    assert (
        cli(
            *arguments, "--preset", "tagger", "--merge", tmp_path / "merge.npy", "--silences", tmp_path / "silences.pt"
        )[0]
        == 0
    )
    assert Syllabifier.from_pretrained(tmp_path / "model")(speech).units[0, :6].tolist() == [0, 0, 3, 1, 1, 2]


def test_from_recordings_to_units(cli, clips, tmp_path, speech, tagger):
    store, model = tmp_path / "store", tmp_path / "model"
    cli("tokenize", clips, "--out", store, "--preset", "tagger")
    assert "there are only" in cli("fit-units", store, "--units", 5000, "--out", model)[2]
    assert cli("fit-units", store, "--units", 8, "--clusters", 16, "--spherical", "--out", model)[0] == 0
    assert cli("tokenize", SAMPLE, "--model", model, "--no-embeddings", "--out", tmp_path / "units")[0] == 0
    (row,) = TokenDataset(tmp_path / "units")
    assert row.units.tolist() == Syllabifier.from_pretrained(model)(speech).units[0].tolist()
    assert row.embeddings is None and set(row.units) == set(range(8))
    assert "MaxPooler" in cli("tokenize", clips, "--model", model, "--pooler", "max", "--out", tmp_path / "other")[2]

    (tmp_path / "scored").mkdir()
    shutil.copy(SAMPLE, tmp_path / "scored")
    syllables = [
        (start, end, f"u{unit}") for (start, _, end), unit in zip(row.times.round(3).tolist(), row.units, strict=True)
    ]
    write_textgrid(tmp_path / "scored" / "speech.TextGrid", syllables=syllables)
    quality = json.loads(cli("evaluate", tmp_path / "scored", "--model", model, "--json")[1])["units"]
    assert quality["one_label_per_unit"] == quality["one_unit_per_label"] == 1


def make_blobs(centres, size, deviation=1.0):
    labels = torch.arange(size) * len(centres) // size  # in order, as a corpus sorted by speaker is
    return centres[labels] + deviation * torch.randn(size, centres.size(1)), labels


def test_k_means_on_a_stream_is_as_good_as_scikit_learns():
    points, _ = make_blobs(2 * torch.randn(60, 16) + 500, 80_000)
    centroids = fit_codebook(lambda: points.split(777), 40).centroids
    inertia = (points - centroids[find_nearest_centroid(points, centroids, False)]).square().sum()
    assert inertia <= 1.02 * MiniBatchKMeans(40, random_state=0).fit(points.double()).inertia_


def test_k_means_on_an_accelerator(accelerator):
    points, labels = make_blobs(9 * torch.randn(20, 16), 5000)
    centroids = fit_codebook(lambda: [points], 20, device=accelerator).centroids
    assert adjusted_rand_score(labels, find_nearest_centroid(points, centroids, False)) > 0.99


def test_spherical_units_ignore_length_and_ward_merges_them():
    points, labels = make_blobs(torch.eye(4), 2000, 0.05)
    codebook = fit_codebook(lambda: [points * torch.rand(2000, 1).exp() ** 5], 4, spherical=True, clusters=24)
    assert codebook.size == 4
    assert adjusted_rand_score(labels, codebook.unit_of[find_nearest_centroid(points, codebook.centroids, True)]) == 1


def test_silence_is_collapsed_and_fused():
    centres = torch.tensor([[10.0, 0], [11, 0], [12, 0], [13, 0], [-10, 0], [-11, 0]])
    codebook = fit_codebook(lambda: [make_blobs(centres, 600, 0.01)[0]], 6, collapse_silence=True)
    start = torch.tensor([[0.0, 1, 2, 3, 4, 6]])
    out = codebook(
        Syllables(start, start + 0.5, start + 1, torch.tensor([6]), embeddings=centres[None, [0, 0, 4, 5, 4, 5]])
    )
    assert (codebook.size, codebook.silence) == (5, 4) and out.units[0, 2:].tolist() == [4, 4]
    assert (out.start.tolist(), out.end.tolist()) == ([[0, 1, 2, 6]], [[1, 2, 5, 7]])


@pytest.mark.parametrize(
    ("options", "expected_status"), [("--preset tagger", 1), ("--encoder mfcc --segmenter mincut", 0)]
)
def test_collapse_silence_needs_segments_for_pauses(options, expected_status, cli, clips, tmp_path):
    assert cli("tokenize", clips, *options.split(), "--out", tmp_path / "store")[0] == 0
    status, _, err = cli(
        "fit-units", tmp_path / "store", "--units", 3, "--collapse-silence", "--out", tmp_path / "model"
    )
    assert status == expected_status and ("would merge speech" in err) == bool(status)
