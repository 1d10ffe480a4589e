"""Compatibility with release 0.2.0. That release wrote every file in `released/0.2.0`; never regenerate them."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SAMPLE
from helpers import get_times, run_examples

from findsylls import InputError, Syllabifier, load_audio, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.tagger import TagDecoder

RELEASED = Path(__file__).parent / "released" / "0.2.0"
MODEL_OUTPUTS = json.loads((RELEASED / "model_outputs.json").read_bytes())
UNITS_OUTPUTS = json.loads((RELEASED / "units_outputs.json").read_bytes())
STORE_NAMES = ["sbs", "causal-tagger", "tagger-with-vowel-weights", "large-tagger"]
CLIP_SAMPLES = 48_000  # the prefix of the sample that the saved models and the stores were run on
_, *PAGES = re.split(r"(?m)^# (?=\S+\.md$)", (RELEASED / "examples.md").read_text(encoding="utf-8"))


class ListDataset(list, torch.utils.data.Dataset):
    pass


@pytest.fixture
def items(speech):
    """The item that the stores contain, and a new one with the same audio."""
    audio = speech[:CLIP_SAMPLES]
    return ListDataset({"id": name, "audio": audio, "text": "=some words", "take": 1} for name in ("first", "second"))


def assert_output_matches(syllables, expected):
    """Counts and unit ids must be equal. Floating-point fields may differ by rounding."""
    for field, expected_values in expected.items():
        actual = getattr(syllables, field)[0]
        if field in ("counts", "units"):
            assert actual.tolist() == expected_values, field
        else:
            np.testing.assert_allclose(actual, expected_values, rtol=1e-4, atol=1e-3, err_msg=field)


def read_rows_by_id(store):
    rows = list(TokenDataset(store))
    assert len({row.id for row in rows}) == len(rows)
    return {row.id: row for row in rows}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.split()[0])
def test_documented_examples_run(page, workspace, cli, capsys, tiny, units):
    run_examples(page, cli, capsys, tiny)


def test_saved_configs_cover_every_released_stage_class():
    models = [Syllabifier.from_pretrained(RELEASED / "models" / name) for name in MODEL_OUTPUTS]
    loaded_classes = {type(module).__name__ for model in models for module in model.modules()}
    assert set((RELEASED / "stage_classes.txt").read_text().split()) - loaded_classes == set()


@pytest.mark.parametrize("name", MODEL_OUTPUTS)
def test_saved_model_gives_released_output(name, speech):
    model = Syllabifier.from_pretrained(RELEASED / "models" / name)
    assert_output_matches(model(speech[:CLIP_SAMPLES]), MODEL_OUTPUTS[name])


@pytest.mark.parametrize("name", STORE_NAMES)
def test_store_opens_with_all_columns(name):
    (row,) = TokenDataset(RELEASED / "stores" / name)
    expected = MODEL_OUTPUTS[name]
    assert (row.id, row.duration, row.metadata) == ("first", 3.0, {"text": "=some words", "take": 1})
    assert row.units.tolist() == expected["units"]
    np.testing.assert_allclose(row.times.T, [expected[field] for field in ("start", "nucleus", "end")], atol=1e-3)
    np.testing.assert_allclose(row.embeddings, expected["embeddings"], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("explicit_model", [False, True])
@pytest.mark.parametrize("name", STORE_NAMES)
def test_store_resumes(name, explicit_model, items, tmp_path):
    store = shutil.copytree(RELEASED / "stores" / name, tmp_path / "store")
    (original,) = TokenDataset(store)
    options = {"model": RELEASED / "models" / name, "columns": ["text", "take"]} if explicit_model else {}
    assert tokenize(items, store, **options)[:3] == (1, 1, [])
    rows = read_rows_by_id(store)
    np.testing.assert_equal(tuple(rows["first"]), tuple(original))
    assert rows["second"].units.tolist() == original.units.tolist()
    assert rows["second"].metadata == original.metadata


@pytest.mark.parametrize("name", ["causal-tagger", "tagger-with-vowel-weights"])
def test_store_refuses_model_with_other_weights(name, items, tmp_path):
    store = shutil.copytree(RELEASED / "stores" / name, tmp_path / "store")
    model = Syllabifier.from_pretrained(RELEASED / "models" / name)
    model.cue.linear.bias[0] += 1
    with pytest.raises(InputError, match="model.weights was"):
        tokenize(items, store, model, columns=["text", "take"])


@pytest.mark.parametrize("name", STORE_NAMES)
def test_migrated_model_saves_in_current_format(name, speech, tmp_path):
    Syllabifier.from_pretrained(RELEASED / "models" / name).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["format_version"] == 3
    assert_output_matches(Syllabifier.from_pretrained(tmp_path)(speech[:CLIP_SAMPLES]), MODEL_OUTPUTS[name])


def test_subclasses_migrate_like_their_base_classes(speech, tmp_path):
    class CustomSyllabifier(Syllabifier):
        pass

    class CustomDecoder(TagDecoder):
        pass

    name = "tagger-with-vowel-weights"
    path = shutil.copytree(RELEASED / "models" / name, tmp_path / name) / "config.json"
    path.write_text(path.read_text().replace("Syllabifier", "CustomSyllabifier").replace("TagDecoder", "CustomDecoder"))
    model = CustomSyllabifier.from_pretrained(path.parent, stages=(CustomDecoder,))
    assert isinstance(model.segmenter, CustomDecoder)
    assert_output_matches(model(speech[:CLIP_SAMPLES]), MODEL_OUTPUTS[name])


def test_store_of_files_resumes_after_corpus_moved(tmp_path):
    store = shutil.copytree(RELEASED / "file-store", tmp_path / "store")
    original_rows = read_rows_by_id(store)
    recording, manifest = shutil.copy(SAMPLE, tmp_path), tmp_path / "segments.csv"
    os.utime(recording, (1e9, 1e9))  # the modification time in the stored stamps
    manifest.write_text("file,id,start,end\nspeech.flac,first,1.0,4.0\nspeech.flac,second,4.0,7.0\n")
    assert tokenize([manifest, recording], store, embeddings=False)[:3] == (1, 2, [])
    rows = read_rows_by_id(store)
    assert {name: row.offset for name, row in rows.items()} == {"first": 1.0, "second": 4.0, "speech.flac": None}
    for name, original in original_rows.items():
        np.testing.assert_equal((rows[name].times, rows[name].units), (original.times, original.units))


def test_store_of_units_preset_resumes(units, items, tmp_path):
    store = shutil.copytree(RELEASED / "units-shards", tmp_path / "store")
    assert tokenize(items, store, "units", embeddings=False)[:3] == (1, 1, [])
    rows = read_rows_by_id(store)
    assert rows["second"].units.tolist() == rows["first"].units.tolist()
    np.testing.assert_allclose(rows["first"].times, get_times(units(items[0]["audio"])), atol=1e-3)


@pytest.mark.parametrize("name", UNITS_OUTPUTS)
def test_units_preset_keeps_its_ids_and_times(name, units, request):
    if name.startswith("sample"):
        waveform = load_audio(SAMPLE).repeat(2 if name == "sample twice" else 1)
    else:
        waveform = load_audio(request.getfixturevalue("dev") / name)
    assert_output_matches(units(waveform), UNITS_OUTPUTS[name])
