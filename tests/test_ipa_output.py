"""Transcriptions and vowels in results, tables, tiers, token stores and streams."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from conftest import SAMPLE
from helpers import read_rows, write_textgrid

from findsylls import Stream, syllabify, tokenize
from findsylls.corpus.dataset import TokenDataset, collate
from findsylls.corpus.predict import Predictor
from findsylls.io.annotation import read_tiers
from findsylls.poolers import MeanPooler
from findsylls.tagger import CTCTranscriber

RELEASED = Path(__file__).parent / "released"


class ListDataset(list, torch.utils.data.Dataset):
    pass


@pytest.fixture
def model(tagger):
    transcriber = CTCTranscriber(tagger.frontend.channels).requires_grad_(False)
    return tagger.replace(pooler=MeanPooler(), transcriber=transcriber)


@pytest.fixture
def expected(model, speech):
    return model(speech).ipa[0]


def test_results_and_tables_have_ipa(model, expected, tagger, tmp_path):
    results = syllabify(SAMPLE, model)
    assert [result.ipa for result in results] == [expected] and len(set(expected)) > 20
    assert results.to_pandas().ipa.tolist() == expected
    for name in ("out.csv", "out.csv", "out.jsonl"):  # the second CSV file replaces the first
        results.save(tmp_path / name)
    assert [row["ipa"] for row in read_rows(tmp_path / "out.csv")] == expected
    assert json.loads((tmp_path / "out.jsonl").read_bytes())["ipa"] == expected
    assert [result.ipa for result in syllabify(SAMPLE, tagger)] == [None]


@pytest.mark.parametrize("elan", [False, True])
def test_annotations_have_an_ipa_tier(elan, model, expected, tmp_path):
    (path,) = syllabify(SAMPLE, model).save(tmp_path, elan)
    tiers = {tier.name: [interval for interval in tier.intervals if interval.label] for tier in read_tiers(path)}
    assert [interval.label for interval in tiers["ipa"]] == expected
    assert [interval[:2] for interval in tiers["ipa"]] == [interval[:2] for interval in tiers["syllables"]]


def test_ipa_within_words_is_empty_for_a_word_without_a_syllable(model, expected, speech, tmp_path):
    soundfile.write(tmp_path / "a.wav", torch.cat([speech, torch.zeros(48_000)]), 16_000)
    (unconstrained,) = syllabify(tmp_path / "a.wav", model)
    start, _, end = unconstrained.times[3]
    write_textgrid(tmp_path / "a.TextGrid", words=[(start, end, "spoken"), (14.0, 14.3, "silent_word")])
    assert [result.ipa for result in syllabify(tmp_path / "a.wav", model, within="words")] == [[expected[3], ""]]


def test_long_recordings_channels_and_streams_have_the_ipa_of_one_call(model, speech, tmp_path):
    audio = speech.repeat(6)
    (expected,) = model(audio).ipa
    soundfile.write(tmp_path / "a.wav", torch.stack([audio, 0 * audio], 1), 16_000)
    assert [result.ipa for result in syllabify(tmp_path / "a.wav", model, channel="each")] == [expected, []]
    stream = Stream(model)
    outputs = [*map(stream.push, audio.split(8000)), stream.finish()]
    assert [text for output in outputs for text in output.ipa[0]] == expected


def test_predictor_results_have_ipa(model, expected, speech):
    (result,) = Predictor(model).predict_step({"id": ["a"], "waveform": speech[None]})
    assert result.ipa == expected


def test_store_keeps_ipa_and_vowels(model, expected, speech, tmp_path):
    tokenize(ListDataset([("speech", speech), ("silence", torch.zeros(8000))]), tmp_path, model)
    rows = {row.id: row for row in TokenDataset(tmp_path)}
    assert (rows["speech"].ipa, rows["silence"].ipa) == (expected, [])
    assert pd.read_parquet(tmp_path).set_index("id").ipa["speech"].tolist() == expected
    batch, output = collate([rows["speech"], rows["silence"]]), model(speech)
    assert batch.ipa == [expected, []]
    for field in ("vowel_start", "vowel_end"):
        np.testing.assert_allclose(getattr(batch, field)[:1], getattr(output, field), atol=1e-4)


def test_corpus_column_named_ipa_is_kept(model, speech, tmp_path):
    tokenize(ListDataset([{"id": "a", "audio": speech[:32_000], "ipa": "həloʊ"}]), tmp_path, model, columns=["ipa"])
    assert [(row.metadata, row.ipa) for row in TokenDataset(tmp_path)] == [({"ipa": "həloʊ"}, None)]


@pytest.mark.parametrize(("name", "embeddings"), [("tagger-store", False), ("0.2.0/stores/causal-tagger", True)])
def test_older_store_migrates_to_one_schema(name, embeddings, speech, tmp_path):
    store = shutil.copytree(RELEASED / name, tmp_path / "store")
    (original,) = TokenDataset(store)
    tokenize(ListDataset([("new", speech[:48_000])]), store, embeddings=embeddings)
    first, second = map(pq.read_schema, store.glob("*.parquet"))
    assert first == second and json.loads(first.metadata[b"findsylls"])["format_version"] == 3
    rows = {row.id: row for row in TokenDataset(store)}
    np.testing.assert_equal(tuple(rows[original.id]), tuple(original))
    assert (rows["new"].vowels is not None) == ("causal" in name)  # the model of format 1 finds no vowels
    assert collate(list(rows.values())).vowel_start is None
