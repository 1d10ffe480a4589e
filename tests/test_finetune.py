"""The inputs and options that fine-tuning takes or refuses. test_cli.py checks that it learns."""

import shutil

import pytest
import torch
from conftest import SAMPLE
from helpers import add_codebook, get_times, write_textgrid

from findsylls import InputError, finetune
from findsylls.evaluation.references import read_reference
from findsylls.presets.recombine import add_pooler
from findsylls.training.corpus import Example
from findsylls.training.finetune import finetune_model


@pytest.fixture
def annotation(speech, tagger, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "a.flac")
    syllables = [(start, end, "x") for start, _, end in get_times(tagger(speech)).round(3).tolist()]
    return write_textgrid(tmp_path / "a.TextGrid", len(speech) / 16_000, syllables=syllables)


def test_tagger_with_codebook_is_refused(annotation, speech, tagger, tmp_path):
    with pytest.raises(InputError, match="would invalidate its codebook"):
        finetune(tmp_path, tmp_path / "mine", add_codebook(add_pooler(tagger, "mean"), speech))
    assert not (tmp_path / "mine").exists()


def test_only_segments_of_a_manifest_are_used(annotation, tagger, tmp_path, monkeypatch):
    monkeypatch.setattr("findsylls.training.finetune.finetune_model", lambda model, *_, **__: model)
    (tmp_path / "list.csv").write_text("file,start,end\na.flac,0,3\na.flac,7,10\n")
    result = finetune(tmp_path / "list.csv", model=tagger)
    assert result.trained_seconds + result.held_out_seconds == pytest.approx(6.0) and not result.errors


def test_trainer_gets_the_index_of_the_device(annotation, speech, tagger, monkeypatch):
    options = {}

    class FakeTrainer:
        def __init__(self, **arguments):
            options.update(arguments)

        def fit(self, *_):
            pass

    monkeypatch.setattr("findsylls.training.finetune.Trainer", FakeTrainer)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_: module)  # everything stays on the CPU
    finetune_model(tagger, [Example(speech, read_reference(annotation))], 1, device="cuda:1")
    assert (options["accelerator"], options["devices"]) == ("cuda", [1])
