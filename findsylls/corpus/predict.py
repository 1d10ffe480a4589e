"""Lightning adapters over the inference loop and the token store: a module, a data module and a callback."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer

from findsylls import SAMPLE_RATE, InputError
from findsylls.corpus.dataset import collate
from findsylls.data.columns import match_columns, select_audio_column
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.data.loading import select_channels
from findsylls.data.records import make_item, to_record
from findsylls.inference.batching import Batch
from findsylls.inference.chunking import ChunkSchedule
from findsylls.inference.loop import check_batch_seconds, load_batches, run_batch, run_inference
from findsylls.inference.merging import ResultMerger
from findsylls.io.results import Failure, Result
from findsylls.model import validation
from findsylls.model.syllabifier import Syllabifier
from findsylls.store.identity import identify_in_memory_item
from findsylls.store.resume import StoreIndex, iter_inputs
from findsylls.store.session import StoreOptions, StoreSession
from findsylls.store.writer import TokenStore
from findsylls.tensors.batch import Syllables

_STANDARD_SAMPLE_RATES = {16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000}


class Predictor(LightningModule):
    """Runs a model in `trainer.predict`. Long items are chunked, whatever the batch.

    | A batch that is | gives |
    |---|---|
    | from `Recordings` | a list of `Result` and `Failure` |
    | a dict with `waveform` (or `audio`) and `id`, and optionally `lengths`, `sample_rate`, other columns | the same |
    | such a dict without `id`, or `(waveform, lengths)`, or a waveform | `Syllables` |
    """

    def __init__(self, model: Syllabifier) -> None:
        super().__init__()
        self.model, self._merger = model, ResultMerger()

    def on_predict_start(self) -> None:
        self._merger = ResultMerger()  # an interrupted run may have left chunks

    def predict_step(self, batch: Any, *_: int) -> Any:
        if isinstance(batch, Batch):
            return list(self._merger.add(batch, run_batch(self.model, batch)).values())
        if isinstance(batch, Mapping):
            return self._predict_dict(batch)
        waveform, *rest = [batch] if isinstance(batch, torch.Tensor) else batch
        if rest and not _is_lengths_argument(rest, waveform):
            raise InputError(
                "A batch must be a waveform or (waveform, lengths), but the second element is not lengths. "
                "To pass ids, labels or a sample rate, make the batch a dict: see Predictor."
            )
        return self._predict_tensor(waveform, rest[0] if rest else None, SAMPLE_RATE)

    def _predict_dict(self, batch: Mapping[str, Any]) -> Any:
        if (audio_column := select_audio_column(batch)) is None:
            raise InputError(f"A batch needs a `waveform`; this one has {', '.join(batch)}.")
        batch = dict(batch)
        if isinstance(audio := batch.pop(audio_column), Mapping):  # a collated Hugging Face audio column
            batch |= {name: audio[name] for name in audio.keys() & {"sampling_rate"}}
            audio = next((audio[key] for key in ("array", "bytes", "path") if key in audio), [])
        if isinstance(audio, list | tuple) and audio and isinstance(audio[0], Real):  # one waveform, not rows
            audio = torch.tensor(audio, device=self.device)
        columns = match_columns(tuple(batch))
        lengths = _get_lengths(batch, audio, columns["lengths"])
        if torch.is_tensor(audio) and not any(
            columns[role] for role in ("id", "start", "end", "channel", "unknown_time")
        ):
            rates = torch.as_tensor(
                batch[columns["sample_rate"][0]] if columns["sample_rate"] else SAMPLE_RATE
            ).unique()
            if len(rates) == 1:
                return self._predict_tensor(audio, lengths, int(rates))
        outcomes: list[Any] = list(run_inference(self.model, list(_iter_batch_items(batch, audio, lengths))))
        if columns["id"]:
            return outcomes
        if failures := [outcome.message for outcome in outcomes if isinstance(outcome, Failure)]:
            raise InputError(f"Batch row {failures[0]}")
        return _collate_on(outcomes, self.device)

    def _predict_tensor(self, waveform: Any, lengths: Any, sample_rate: int) -> Syllables:
        if waveform.shape[-1] <= ChunkSchedule(self.model.declarations, sample_rate).max_unchunked_size:
            return self.model(waveform, lengths, sample_rate)
        waveform, lengths = validation.validate_batch(*validation.convert_to_tensors(waveform, lengths))
        rows = zip(waveform.numpy(force=True), lengths.tolist(), strict=True)
        items = [AudioItem("waveform", row[:length], sample_rate=sample_rate) for row, length in rows]
        results: Any = list(run_inference(self.model, items))  # valid arrays cannot fail
        return _collate_on(results, waveform.device)


class Recordings(LightningDataModule):
    """Recordings in batches of similar length, each given to exactly one process.

    Args:
        source: files, directories, globs, manifests and shards (docs/corpora.md lists the formats); a Hugging Face
            data set; or a torch Dataset or list of waveforms, `(name, waveform)` pairs, or dicts with `audio` and `id`.
        seconds: the maximum padded audio in a batch. The default suits the device; lower it if memory runs out.
        channel: the channel to read, counting from 1.
        sample_rate: of a Dataset's waveforms, unless an item states its own. They are resampled on the device.
    """

    def __init__(
        self, source: Any, seconds: float | None = None, channel: int | None = None, sample_rate: int = SAMPLE_RATE
    ) -> None:
        super().__init__()
        check_batch_seconds(seconds)
        self.corpus = (
            source if isinstance(source, CorpusIndex) else CorpusIndex(source, sample_rate, allow_overlap=True)
        )
        self.seconds, self.channel = seconds, channel
        self.session: StoreSession | None = None  # a `StoreWriter` sets it for one run

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if trainer is not None and trainer.world_size > 1:
            self.corpus.synchronize_dataset(trainer.global_rank, trainer.world_size, trainer.strategy.broadcast)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch  # `load_batches` and `run_batch` move the tensors

    def predict_dataloader(self) -> Iterable[Batch]:
        trainer: Any = self.trainer
        session, self.session = self.session, None
        if session is None:
            inputs = iter_inputs(self.corpus, StoreIndex(), trainer.global_rank, trainer.world_size)
            items: Iterable = chain.from_iterable(select_channels((item for item, _ in inputs), self.channel))
        else:
            items = session.iter_pending_items(self.corpus, trainer.global_rank, trainer.world_size)
        yield from load_batches(trainer.lightning_module.model, items, self.seconds)


class StoreWriter(Callback):
    """Writes predictions to a store, and resumes one that is unfinished.

    They come from `Recordings`, or from a DataLoader of dicts with an `id`. Afterwards `written`, `resumed`, `failures`
    and `pruned` cover all processes. Pass `return_predictions=False` to `predict`, or Lightning also keeps every result
    in memory.

    Args:
        embeddings: whether to store them. By default the store's own setting, and true for a new store.
        shard_bytes, shard_seconds: a shard is written when the buffer is this large or this old, which bounds both
            memory and the work that a crash loses.
        columns: the corpus's columns to keep, such as "text" and "speaker". By default the store's own.
        prune: remove the rows that are not among the inputs.
    """

    def __init__(
        self,
        folder: str | Path,
        embeddings: bool | None = None,
        shard_bytes: int = StoreOptions.shard_bytes,
        shard_seconds: float = StoreOptions.shard_seconds,
        columns: Sequence[str] = (),
        prune: bool = False,
    ) -> None:
        self.store = TokenStore(folder)
        self.options = StoreOptions(embeddings, columns, shard_bytes, shard_seconds, prune)
        self.written = self.resumed = self.pruned = 0
        self.failures: list[Failure] = []

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "predict":
            return
        data: Any = getattr(trainer, "datamodule", None)
        self._has_loader = not isinstance(data, Recordings)
        arguments = pl_module.model, self.options, None if self._has_loader else data.channel, self._has_loader
        self._session: StoreSession = _call_on_rank_zero(trainer, lambda: self.store.start_session(*arguments))
        if not self._has_loader:
            data.session = self._session

    def on_predict_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not isinstance(outputs, list):
            raise InputError("StoreWriter needs ids: use `Recordings`, or batches that are dicts with an `id`.")
        for outcome in outputs:
            (self._session.add_loader_outcome if self._has_loader else self._session.add)(outcome)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._session.flush()
        reports = []
        try:
            for rank in range(trainer.world_size):
                report = trainer.strategy.broadcast(self._session.report, rank)
                reports += [report] if trainer.is_global_zero else []
        except RuntimeError as error:
            raise InputError("Another process has stopped. This one's share is stored; run them all again.") from error
        summary = _call_on_rank_zero(trainer, lambda: self._session.commit(reports))
        self.written, self.resumed, self.failures, self.pruned = summary


def _call_on_rank_zero(trainer: Trainer, function: Callable[[], Any]) -> Any:
    """Return the result of `function`, or raise its error, on every rank."""
    try:
        result = function() if trainer.is_global_zero else None
    except (InputError, OSError) as error:
        result = error  # the other ranks wait for the broadcast
    if isinstance(result := trainer.strategy.broadcast(result), Exception):
        raise result
    return result


def _collate_on(results: list[Result], device: torch.device) -> Syllables:
    return Syllables._make(field if field is None else field.to(device) for field in collate(results))


def _get_lengths(batch: dict[str, Any], audio: Any, names: list[str]) -> torch.Tensor | None:
    """The sample count of each row of a padded dict batch, if it states them."""
    if isinstance(audio, Sequence):
        return None  # its rows are not padded
    # A column `length` often counts seconds, frames or characters instead.
    if names[:1] in ([], ["length"]) and "attention_mask" in batch:
        return batch.pop("attention_mask").sum(1)
    if not names:
        return None
    lengths, rows = torch.as_tensor(batch[names[0]]).flatten(), torch.atleast_2d(torch.as_tensor(audio))
    if lengths.is_floating_point() or (
        names[0] == "length" and any(map(validation.has_signal_after, rows, lengths.tolist()))
    ):
        raise InputError(
            f"Expected `{names[0]}` to be integer sample counts of shape (batch,) for a waveform of shape "
            f"{list(rows.shape)}, not {lengths.tolist()}. Pass the sample counts as `lengths`."
        )
    return lengths


def _iter_batch_items(batch: dict[str, Any], audio: Any, lengths: torch.Tensor | None) -> Iterator[AudioItem | Failure]:
    """Undo the collation of a dict batch."""
    rows: Any = audio if isinstance(audio, Sequence) else torch.atleast_2d(torch.as_tensor(audio).cpu())
    if lengths is not None:
        sizes = lengths.tolist()
        if len(sizes) != len(rows) or not all(0 <= size <= max(rows.shape[1:]) for size in sizes):
            raise InputError(f"Expected a waveform (batch, time) that matches lengths={sizes}, not {list(rows.shape)}.")
        rows = [row[..., :size] for row, size in zip(rows, sizes, strict=True)]
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}
    for name in match_columns(tuple(batch))["sample_rate"]:
        rates = torch.as_tensor(batch[name]).flatten().tolist()
        values[name] = rates[0] if len(rates) == 1 else rates
    values = {name: [value] * len(rows) if isinstance(value, str | Real) else value for name, value in values.items()}
    columns = {name: v for name, v in values.items() if isinstance(v, list | tuple) and len(v) == len(rows)}
    for name in match_columns(tuple(batch))["id"]:
        if name not in columns or (len(rows) > 1 and isinstance(batch[name], str | Real)):
            raise InputError(f"Expected mono audio as (batch, time), but {len(rows)} rows have the ids {batch[name]}.")
    for index, row in enumerate(rows):
        record = to_record({name: column[index] for name, column in columns.items()} | {"audio": row})
        item_id = record.id or str(index)
        item = make_item(record, item_id, item_id, SAMPLE_RATE)
        yield item if isinstance(item, Failure) else item._replace(identity=identify_in_memory_item(item))


def _is_lengths_argument(rest: list[Any], waveform: torch.Tensor) -> bool:
    """Loaders also yield `(waveform, label)` and `(waveform, sample_rate)`. As lengths, those would cut off signal."""
    if len(rest) > 1 or not torch.is_tensor(rest[0]):
        return False
    shortest, longest = int(rest[0].min()), int(rest[0].max())
    is_ambiguous = 0 <= longest < SAMPLE_RATE or (shortest == longest and longest in _STANDARD_SAMPLE_RATES)
    return not (is_ambiguous and validation.has_signal_after(waveform, longest))
