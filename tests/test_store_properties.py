"""The store's guarantees under random histories, against a dictionary as the model."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from store_helpers import ProbeModel, read_store, run_ranks, write_file, write_tar

from findsylls import tokenize
from findsylls.store import shards

KINDS = 2 * ["directory", "manifest", "archive"]  # all corpora share their names and their files' size
NAMES = ["a", "b", "a#2", "c"]
corpus_indices, names = st.integers(0, len(KINDS) - 1), st.sampled_from(NAMES)
selections = st.lists(corpus_indices, min_size=1, unique=True) | st.permutations(range(len(KINDS)))


class ItemState(NamedTuple):
    value: int  # of its samples; no two versions of any items share one
    duration: float
    text: str | None


@dataclass
class Corpus:
    kind: str
    directory: Path
    items: dict[str, ItemState] = field(default_factory=dict)
    removed_names: set[str] = field(default_factory=set)
    is_mounted: bool = True
    # An item that both moves and changes between two runs cannot always be recognized, so histories exclude that.
    has_moved: bool = False
    has_changed: bool = False

    @property
    def source(self):
        return self.directory / {"directory": "", "manifest": "list.csv", "archive": "shard.tar"}[self.kind]

    def get_file(self, name):
        return self.source if self.kind == "archive" else self.directory / f"{name}.wav"

    def write_listing(self):
        if self.kind == "manifest":
            lines = [f"{name},{name}.wav,0,{item.duration},{item.text}\n" for name, item in self.items.items()]
            write_file(self.source, "id,file,start,end,text\n" + "".join(lines))
        elif self.kind == "archive":
            pairs = (((f"{name}.wav", item.value), (f"{name}.txt", item.text)) for name, item in self.items.items())
            write_tar(self.source, [member for pair in pairs for member in pair])


class Interruption(BaseException):
    pass


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.model, self.counter = Path(tempfile.mkdtemp()).resolve(), ProbeModel(), count(1)
        self.store = self.root / "store"
        self.corpora = [Corpus(kind, self.root / f"corpus-{index}") for index, kind in enumerate(KINDS)]
        self.is_finished = True  # an interrupted run may have widened a column in only some shards
        self.keys_by_value = {}  # a key is a corpus's index and an item's name
        self.expected, self.ids = {}, {}  # by key: the state and the file of each row, and its id

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize(is_stored=st.booleans())
    def create_corpora(self, is_stored):
        for index in range(len(KINDS)):
            for name in NAMES[:2]:
                self.write_item(index, name)
        if is_stored:
            self.resume(range(len(KINDS)), 0, False)

    def write_item(self, index, name):
        corpus, value = self.corpora[index], next(self.counter)
        default = ItemState(value, 0.1, None if corpus.kind == "directory" else f"text {value}")
        corpus.items[name] = corpus.items.get(name, default)._replace(value=value)
        self.keys_by_value[value] = index, name
        if corpus.kind != "archive":
            os.utime(write_file(corpus.get_file(name), value), (value, value))  # the clock may be too coarse
        corpus.write_listing()

    @rule(index=corpus_indices, name=names)
    def add(self, index, name):
        corpus = self.corpora[index]
        if corpus.is_mounted and name not in corpus.items.keys() | corpus.removed_names:
            self.write_item(index, name)

    @rule(index=corpus_indices, name=names, change=st.sampled_from(["audio", "text", "end", "removal"]))
    def edit(self, index, name, change):
        corpus = self.corpora[index]
        if not corpus.is_mounted or corpus.has_moved or name not in corpus.items:
            return
        corpus.has_changed, item = True, corpus.items[name]
        if change == "audio":
            self.write_item(index, name)
        elif change == "text" and corpus.kind != "directory":
            corpus.items[name] = item._replace(text=f"text {next(self.counter)}")
        elif change == "end" and corpus.kind == "manifest":
            corpus.items[name] = item._replace(duration=0.05 if item.duration == 0.1 else 0.1)
        elif change == "removal" and len(corpus.items) > 1:
            del corpus.items[name]
            corpus.removed_names.add(name)
            (corpus.directory / f"{name}.wav").unlink(missing_ok=True)
        corpus.write_listing()

    @rule(index=corpus_indices)
    def touch(self, index):
        for path in self.corpora[index].directory.glob("*"):
            os.utime(path, 2 * (next(self.counter),))

    @rule(index=corpus_indices, is_copy=st.booleans())
    def move_or_copy(self, index, is_copy):
        corpus, target = self.corpora[index], self.root / f"moved-{next(self.counter)}"
        if corpus.is_mounted and not corpus.has_changed:
            shutil.copytree(corpus.directory, target, copy_function=shutil.copy if is_copy else shutil.move)
            corpus.directory, corpus.has_moved = target, True

    @rule()
    def move_store(self):
        if self.store.exists():
            self.store = self.store.rename(self.root / f"store-{next(self.counter)}")

    @rule(index=corpus_indices)
    def unmount_or_mount(self, index):
        corpus = self.corpora[index]
        paths = corpus.directory, corpus.directory.with_suffix(".unmounted")
        Path.rename(*(paths if corpus.is_mounted else paths[::-1]))
        corpus.is_mounted = not corpus.is_mounted

    @rule(index=corpus_indices)
    def reorder(self, index):
        if (corpus := self.corpora[index]).is_mounted:
            corpus.items = dict(reversed(corpus.items.items()))
            corpus.write_listing()

    @rule(indices=selections, world_size=st.integers(0, 3), prune=st.sampled_from([False, False, False, True]))
    def resume(self, indices, world_size, prune):
        """A `world_size` of 0 calls `tokenize` itself."""
        inputs, sources = self.get_inputs(indices), [self.corpora[index].source for index in indices]
        if not inputs:
            return
        self.model.call_count, self.is_finished = 0, True
        if world_size:
            summary = run_ranks(sources, self.store, self.model, world_size, columns=["text"], prune=prune)
        else:
            summary = tokenize(sources, self.store, self.model, columns=["text"], prune=prune)
        done = {key for key in inputs.keys() & self.expected.keys() if inputs[key][0][:2] == self.expected[key][0][:2]}
        failure_count = sum(not self.corpora[index].is_mounted for index in indices)
        pruned = self.expected.keys() - inputs.keys() if prune and not failure_count else set()
        assert (summary.written, summary.resumed) == (len(inputs) - len(done), len(done))
        assert (len(summary.failures), summary.pruned) == (failure_count, len(pruned))
        assert self.model.call_count <= summary.written
        self.expected = {key: row for key, row in (self.expected | inputs).items() if key not in pruned}
        self.ids = {key: row_id for key, row_id in self.ids.items() if key not in pruned}
        for index, _ in inputs:
            self.corpora[index].has_moved = self.corpora[index].has_changed = False

    @rule(indices=selections, world_size=st.integers(1, 3), write_count=st.integers(0, 4))
    def interrupt(self, indices, world_size, write_count):
        """Each row is then in its old state or in its new one."""
        write_shard, calls, self.is_finished = shards.write_shard, count(), False

        def write_or_raise(*arguments):
            if next(calls) == write_count:
                raise Interruption
            write_shard(*arguments)

        sources = [self.corpora[index].source for index in indices]
        with patch.object(shards, "write_shard", write_or_raise), suppress(Interruption):
            run_ranks(sources, self.store, self.model, world_size, columns=["text"])
        actual, _ = self.read_rows()
        self.expected |= {key: row for key, row in self.get_inputs(indices).items() if actual.get(key) == row}

    @invariant()
    def store_equals_model(self):
        actual, ids = self.read_rows()
        assert actual == self.expected
        assert self.ids.items() <= ids.items()
        self.ids = ids

    def get_inputs(self, indices):
        return {
            (index, name): (item, str(corpus.get_file(name)))
            for index in indices
            if (corpus := self.corpora[index]).is_mounted
            for name, item in corpus.items.items()
        }

    def read_rows(self):
        states, ids = {}, {}
        for row_id, row in read_store(self.store, self.is_finished).items():
            key = self.keys_by_value[row["units"][0]]
            assert key not in states
            states[key], ids[key] = (ItemState(row["units"][0], row["duration"], row["text"]), row["file"]), row_id
        return states, ids


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(
    max_examples=15,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
