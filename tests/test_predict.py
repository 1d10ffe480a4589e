"""The Lightning adapters: `Predictor`, `Recordings` and `StoreWriter`."""

from pathlib import Path

import numpy as np
import pytest
import soxr
import torch
from helpers import get_times
from lightning import Trainer
from torch.utils.data import DataLoader

from findsylls import InputError, Syllabifier
from findsylls.corpus.dataset import TokenDataset
from findsylls.corpus.predict import Predictor, Recordings, StoreWriter
from findsylls.io.results import Result

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def predict_batches(model, *callbacks, **data):
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=list(callbacks))
    return trainer.predict(Predictor(model), **data)


def test_recordings_read_manifests(clips, tagger, tmp_path):
    (tmp_path / "list.txt").write_text("clips/1.wav\r\n\r\nclips/2.wav\r\nclips/gone.wav", encoding="utf-8-sig")
    (tmp_path / "list.csv").write_text(f"speaker;file\nx;{clips / '3.wav'}\n")
    batches = predict_batches(tagger, datamodule=Recordings([tmp_path / "list.txt", tmp_path / "list.csv"]))
    is_result = {Path(outcome.file).stem: isinstance(outcome, Result) for batch in batches for outcome in batch}
    assert is_result == {"1": True, "2": True, "3": True, "gone": False}


def test_dataset_fills_and_resumes_store(speech, tagger, tmp_path, caplog):
    items = [("first", speech[:30_000]), ("second", speech[30_000:].numpy()), ("bad", torch.zeros(2, 9))]
    for written in (2, 0):
        predict_batches(tagger, writer := StoreWriter(tmp_path), datamodule=Recordings(items))
        assert (writer.written, [failure.file for failure in writer.failures]) == (written, ["bad"])
    items[0] = ("first", speech[1:30_001])
    predict_batches(tagger, StoreWriter(tmp_path), datamodule=Recordings(items))
    assert sorted(row.id for row in TokenDataset(tmp_path)) == ["first", "first#2", "second"]
    assert "such as first, have the id of a stored row" in caplog.text


def test_loader_of_waveforms_and_lengths(speech, tagger):
    (output,) = predict_batches(tagger, dataloaders=DataLoader([(speech, 30_000), (speech, 50_000)], 2))
    np.testing.assert_allclose(get_times(output), get_times(tagger(speech[:30_000])), atol=1e-4)
    clip = speech[:16_000]  # a length that equals a sample rate, and cuts nothing off
    (output,) = predict_batches(tagger, dataloaders=DataLoader([(clip, 16_000)] * 2, 2))
    np.testing.assert_allclose(get_times(output), get_times(tagger(clip)), atol=1e-4)


@pytest.mark.parametrize("second", [16_000, 44_100, 7, "label"])
def test_loader_of_sample_rates_or_labels_is_refused(second, speech, tagger):
    with pytest.raises(InputError, match="not lengths"):
        predict_batches(tagger, dataloaders=DataLoader([(speech, second)] * 2, 2))


def test_loader_of_dicts_fills_and_resumes_store(speech, tagger, tmp_path):
    audio = torch.from_numpy(soxr.resample(speech[:64_000].numpy(), 16_000, 24_000))
    items = [
        {"id": f"u{index}", "waveform": audio.clone(), "lengths": 20_000 * index, "sample_rate": 24_000, "who": index}
        for index in range(5)
    ]
    items[3]["waveform"][9] = torch.nan
    for subset, written in ((items[:3], 3), (items, 1)):
        predict_batches(tagger, writer := StoreWriter(tmp_path, columns=["who"]), dataloaders=DataLoader(subset, 2))
        assert writer.written == written
    rows = {row.id: row for row in TokenDataset(tmp_path)}
    assert [failure.file for failure in writer.failures] == ["u3"]
    assert [rows[name].metadata["who"] for name in sorted(rows)] == [0, 1, 2, 4]
    np.testing.assert_allclose(rows["u4"].times, get_times(tagger(audio[:80_000], sample_rate=24_000)), atol=1e-3)


def test_dict_batch_with_invalid_lengths_is_refused(speech, tagger):
    with pytest.raises(InputError, match="lengths"):
        Predictor(tagger).predict_step({"id": ["a"], "waveform": speech[None], "lengths": [len(speech) + 1]})


@pytest.mark.parametrize("has_ids", [False, True])
def test_long_items_are_chunked(has_ids, long_speech):
    model, input_sizes = Syllabifier.from_preset("sbs"), []
    waveform, lengths = long_speech.expand(2, -1), torch.tensor([len(long_speech), 50_000])
    expected = model(waveform, lengths)
    model.frontend.register_forward_pre_hook(lambda _, arguments: input_sizes.append(arguments[0].size(1)))
    output = Predictor(model).predict_step(
        {"waveform": waveform, "lengths": lengths} | ({"id": [7, 8]} if has_ids else {})
    )
    assert max(input_sizes) < len(long_speech)
    for row in range(2):
        actual = output[row].times if has_ids else get_times(output, row)
        np.testing.assert_allclose(actual, get_times(expected, row), atol=2e-4)


@pytest.mark.parametrize("name", ["lengths", "audio_lens", "length"])
def test_dict_batch_uses_the_column_names_of_tables(name, speech, tagger):
    waveform, lengths = (
        torch.nn.utils.rnn.pad_sequence([speech[::2], speech[:64_000:2]], True),
        [len(speech[::2]), 32_000],
    )
    batch = {"path": ["a.wav", "b.wav"], "wav": waveform, name: torch.tensor(lengths), "sr": torch.tensor([8000])}
    expected = get_times(tagger(speech[:64_000:2], sample_rate=8000))
    np.testing.assert_allclose(get_times(Predictor(tagger).predict_step(batch), 1), expected, atol=2e-4)
    batch |= {"start_time": torch.tensor([0.0, 1.0]), "end_time": torch.tensor([4.0, 3.0])}
    np.testing.assert_allclose(get_times(Predictor(tagger).predict_step(batch), 0), expected, atol=2e-4)
    assert [result.duration for result in Predictor(tagger).predict_step(batch | {"id": ["a", "b"]})] == [4, 2]


@pytest.mark.parametrize("ids", [{}, {"id": ["a", "b"]}])
@pytest.mark.parametrize("column", [{"length": [12, 30]}, {"length": [3.0, 3.0]}, {"lengths": torch.tensor([1, 0.5])}])
def test_dict_batch_with_lengths_in_other_units_is_refused(column, ids, speech, tagger):
    with pytest.raises(InputError, match="integer sample counts"):
        Predictor(tagger).predict_step({"waveform": speech[:48_000].expand(2, -1)} | column | ids)


def test_dict_batch_with_a_channel_dimension(speech, tagger):
    clip, predict = speech[:48_000], Predictor(tagger).predict_step
    for audio in (clip[None, None], [clip[None]]):
        np.testing.assert_allclose(predict({"id": ["a"], "audio": audio})[0].times, get_times(tagger(clip)), atol=2e-4)
    stereo = clip.expand(2, -1)
    for audio in (stereo[None], stereo.T[None], [stereo], [stereo.T]):
        assert "shape (time,)" in predict({"id": ["a"], "audio": audio})[0].message
        with pytest.raises(ValueError, match=r"\(time,\)"):
            predict({"audio": audio})
    with pytest.raises(InputError, match=r"\(batch, time\)"):
        predict({"id": "a", "audio": stereo})
    with pytest.raises(ValueError, match=r"\(batch, time\)"):
        tagger(clip[:3200, None])


def test_dict_batch_with_a_flat_list_of_samples(speech, tagger):
    clip, predict = speech[:48_000], Predictor(tagger).predict_step
    expected = get_times(tagger(clip))
    np.testing.assert_allclose(get_times(predict({"waveform": clip.tolist()})), expected, atol=2e-4)
    np.testing.assert_allclose(predict({"id": "a", "waveform": clip.tolist()})[0].times, expected, atol=2e-4)
