"""Tiny corpora, and a model that costs nothing and whose output identifies its input."""

import io
import pickle
import tarfile
import wave
from itertools import zip_longest

import pyarrow.parquet as pq
import torch

from findsylls import Syllabifier
from findsylls.data.discovery import CorpusIndex
from findsylls.inference.loop import run_inference
from findsylls.store.session import StoreOptions
from findsylls.store.writer import TokenStore
from findsylls.tensors.batch import Syllables

SAMPLE_COUNT = 1600


class ProbeModel(Syllabifier):
    """Gives one syllable, whose unit is the first 16-bit sample. `call_count` counts the items that it has run on."""

    call_count = 0

    def __init__(self):
        super().__init__(torch.nn.Identity(), torch.nn.Identity(), pooler=torch.nn.Identity())

    def forward(self, waveform, lengths=None, sample_rate=16_000):
        self.call_count += len(waveform)
        end, units = lengths[:, None] / sample_rate, (waveform[:, :1] * 32_768).round().long()
        nucleus = end * (units % 2) * 0.9
        counts = torch.ones(len(waveform), dtype=torch.long)
        return Syllables(0 * end, nucleus, end, counts, units=units, embeddings=units[..., None].float())


def encode_wav(value):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(value.to_bytes(2, "little") * SAMPLE_COUNT)
    return buffer.getvalue()


def make_samples(value):
    return torch.full((SAMPLE_COUNT,), value / 32_768)


def write_file(path, content):
    """`content` is text, bytes, or the value of a WAV file's samples."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encode_wav(content) if isinstance(content, int) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tar(path, members):
    """`members` are pairs of a name and its text, or the value of its samples."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            data, member = content.encode() if isinstance(content, str) else encode_wav(content), tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return write_file(path, buffer.getvalue())


def read_store(store, is_finished=True):
    """The rows by id, read without findsylls. Ids must be unique, and a finished run leaves one schema."""
    tables = [pq.read_table(shard) for shard in store.glob("*.parquet")]
    assert not is_finished or all(table.schema == tables[0].schema for table in tables)
    rows = [row for table in tables for row in table.to_pylist()]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def read_units(store):
    return {row_id: row["units"][0] for row_id, row in read_store(store).items()}


def run_ranks(source, store, model, world_size, **options):
    """`tokenize` as `world_size` ranks that take turns, with a shard for each row."""
    corpus, first = CorpusIndex(source), TokenStore(store).start_session(model, StoreOptions(shard_bytes=1, **options))
    sessions = [pickle.loads(pickle.dumps(first)) for _ in range(world_size)]
    shares = [
        list(run_inference(model, session.iter_pending_items(corpus, rank, world_size)))
        for rank, session in enumerate(sessions)
    ]
    for outcomes in zip_longest(*shares):
        for session, outcome in zip(sessions, outcomes, strict=True):
            if outcome is not None:
                session.add(outcome)
    return sessions[0].commit([session.report for session in sessions])
