"""The rows of archives, data sets and dict batches, and their conversion to items."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from findsylls import InputError
from findsylls.data.columns import COLUMN_NAMES, ColumnError, Record, parse_row
from findsylls.data.item import AudioItem
from findsylls.io.results import Failure


def to_record(row: Any) -> Record:
    """Normalize a dict, a waveform, or a pair of an id and a waveform."""
    if isinstance(row, Mapping):
        try:
            return parse_row(row)
        except ColumnError:
            raise
        except ValueError as error:
            return Record(error, None if row.get("id") is None else str(row["id"]))
    if isinstance(row, tuple | list):
        if len(row) != 2 or not isinstance(row[0], str | int | Path):
            raise InputError("An item must be a waveform, a pair of a name and a waveform, or a dict with `audio`.")
        return Record(row[1], str(row[0]), metadata={"id": row[0]})
    return Record(row)


def make_item(record: Record, file: str, item_id: str, sample_rate: int) -> AudioItem | Failure:
    """`sample_rate` applies to decoded samples, unless the record states their rate."""
    item = AudioItem(file, b"", item_id, record.start, record.end, record.channel, metadata=record.metadata or {})
    item = item._replace(corpus_id=record.id)
    if isinstance(audio := record.audio, Exception):
        return Failure(file, f"{item.label}: {audio if isinstance(audio, ValueError) else repr(audio)}")
    try:
        if hasattr(audio, "get_all_samples"):  # a torchcodec decoder; Hugging Face attaches its encoded input
            audio = getattr(audio, "_hf_encoded", None) or _decode_samples(audio)
        sample_rate = record.sample_rate or sample_rate
        if isinstance(audio, Mapping):
            sample_rate = audio.get("sampling_rate") or sample_rate
            audio = next((audio[key] for key in ("bytes", "array", "path") if audio.get(key) is not None), None)
        if isinstance(audio, str | Path | bytes):
            return item._replace(source=audio if isinstance(audio, bytes) else Path(audio))
        samples = _validate_samples(audio, int(sample_rate), record.channel)
        return item._replace(source=samples, sample_rate=int(sample_rate))
    except (TypeError, ValueError, RuntimeError) as error:
        return Failure(file, f"{item.label}: {error}")


def _decode_samples(decoder: Any) -> dict[str, Any]:
    samples = decoder.get_all_samples()
    return {"array": samples.data.mean(0), "sampling_rate": samples.sample_rate}


def _validate_samples(audio: Any, sample_rate: int, channel: int | None) -> Any:
    import torch

    from findsylls.model.validation import check_sample_rate

    check_sample_rate(sample_rate)
    if audio is None:
        raise ValueError(f"no audio; expected a file or one of the keys {', '.join(COLUMN_NAMES['audio'])}.")
    samples = torch.as_tensor(audio).detach().cpu()
    if samples.dim() == 2 and len(samples) == 1:
        samples = samples[0]
    elif samples.dim() == 2 and channel and channel <= len(samples) < samples.size(1):
        samples = samples[channel - 1]
    if samples.dim() != 1 or not samples.is_floating_point():
        raise ValueError(f"expected float samples of shape (time,), not {samples.dtype} {list(samples.shape)}.")
    if not samples.isfinite().all():
        raise ValueError("it contains NaN or infinite samples.")
    return samples.float().contiguous().numpy()
