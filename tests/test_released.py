"""Compatibility with release 0.1.0. `released/` has its documented examples, and two stores that it wrote."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import get_times, load_released_tagger, run_examples

from findsylls import InputError, Syllabifier, tokenize
from findsylls.corpus.dataset import TokenDataset
from findsylls.store.writer import TokenStore

RELEASED = Path(__file__).parent / "released"
_, *PAGES = re.split(r"(?m)^# (?=\S+\.md$)", (RELEASED / "examples.md").read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.split()[0])
def test_documented_examples_run(page, workspace, cli, capsys, tiny, units):
    # the default model has changed, so outputs are not compared
    run_examples(page.replace("```output", "```text"), cli, capsys, tiny)


def test_default_model_gives_documented_output(speech):
    out = load_released_tagger()(speech)
    assert (
        f"{int(out.counts)} syllables; the first four end at {[round(t, 1) for t in out.end[0, :4].tolist()]}"
        in "".join(PAGES)
    )


@pytest.mark.parametrize(("name", "samples"), [("sbs-store", None), ("tagger-store", 60_000)])
def test_store_opens_and_its_model_reproduces_it(name, samples, speech):
    (row,) = TokenDataset(RELEASED / name)
    actual = TokenStore(RELEASED / name).load_model()(speech[:samples])
    np.testing.assert_allclose(row.times, get_times(actual), atol=1e-3)
    assert row.units.tolist() == actual.units[0].tolist() and row.id == row.file
    assert samples or row.embeddings.shape == (len(row.units), 13)


@pytest.mark.parametrize("explicit_model", [False, True])
def test_store_resumes_only_with_its_saved_model(explicit_model, speech, tmp_path):
    class ListDataset(list, torch.utils.data.Dataset):
        pass

    store = shutil.copytree(RELEASED / "tagger-store", tmp_path / "store")
    (original,) = TokenDataset(store)
    items = ListDataset([("first", speech[:60_000]), ("second", speech[60_000:])])
    with pytest.raises(InputError, match="CausalNetwork"):
        tokenize(items, store, Syllabifier.from_preset(pooler="mean"), embeddings=False)
    assert tokenize(items, store, load_released_tagger() if explicit_model else None, embeddings=False)[:3] == (
        1,
        1,
        [],
    )
    assert sorted(pd.read_parquet(store).id) == ["first", "second"]
    np.testing.assert_equal(tuple(next(row for row in TokenDataset(store) if row.id == "first")), tuple(original))
