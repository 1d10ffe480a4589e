"""One run's writes to a store.

An input that cannot belong to an existing row is appended at once. Any other is deferred, and its output, unless the
store has one for its content, is staged where readers do not see it. At the end of the run, when all ranks' inputs are
known, `commit` matches them with the rows and replaces each affected shard atomically. So at every moment each row is
there exactly once, and a killed run loses no staged output.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from findsylls import InputError
from findsylls.data.discovery import CorpusIndex
from findsylls.data.item import AudioItem
from findsylls.io.results import Failure, Outcome, Result
from findsylls.io.tables import Table
from findsylls.store import resume, shards
from findsylls.store.commit import commit_inputs
from findsylls.store.editor import ShardEditor
from findsylls.store.identity import Identity, hash_columns, select_columns
from findsylls.store.shards import RowFields

_logger = logging.getLogger("findsylls")


@dataclass
class StoreOptions:
    """What a run stores, and how often it writes. `corpus.predict.StoreWriter` documents the fields."""

    embeddings: bool | None = None
    columns: Sequence[str] = ()
    shard_bytes: int = 16 << 20
    shard_seconds: float = 30.0
    prune: bool = False

    def __post_init__(self) -> None:
        names = [self.columns] if isinstance(self.columns, str) else self.columns
        self.columns = [name for name in dict.fromkeys(names) if name != "id"]
        if reserved := set(self.columns) & set(shards.RESERVED_COLUMNS):
            raise InputError(f"The column name {min(reserved)} is reserved by the store, so it cannot be kept.")


@dataclass
class RankReport:
    """What `commit` needs from each rank."""

    appended_count: int = 0
    repeated_count: int = 0  # of the items that a user's loader yielded again
    deferred: list[RowFields] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    has_unidentified_failure: bool = False
    is_exhausted: bool = False  # whether the rank has listed its whole share
    column_names: set[str] = field(default_factory=set)  # that some input has


class RunSummary(NamedTuple):
    """Each input counts in exactly one of `written`, `resumed` and `failures`."""

    written: int
    resumed: int
    failures: list[Failure]
    pruned: int


class StoreSession:
    """It is picklable, and each rank uses its own copy. Create it with `TokenStore.start_session`."""

    def __init__(self, editor: ShardEditor, options: StoreOptions, has_loader: bool) -> None:
        self.editor, self.options = editor, options
        self.index, self.report = editor.take_over(), RankReport(is_exhausted=has_loader)
        self._buffer: list[tuple[Result, RowFields]] = []
        self._buffer_bytes, self._flush_time = 0, time.time()
        self._loader_rows: set[Identity] | None = set() if has_loader else None  # those that this run appended

    def iter_pending_items(
        self, corpus: CorpusIndex, rank: int = 0, world_size: int = 1
    ) -> Iterator[AudioItem | Failure]:
        """Yield this rank's share of the inputs for whose content the store has no output."""
        for item, identity in resume.iter_inputs(corpus, self.index, rank, world_size):
            if identity is None:
                self.report.has_unidentified_failure = True
                yield item
            elif isinstance(item, Failure):
                self.report.deferred.append(RowFields(identity, {}))
                yield item
            elif self._register_input(fields := self._select_fields(identity, item.metadata)):
                channel = item.channel or self.editor.header["channel"]
                yield item._replace(identity=fields.identity, metadata=fields.columns, channel=channel)
        self.report.is_exhausted = True

    def add_loader_outcome(self, outcome: Outcome) -> None:
        """Add an outcome of a user's loader, which also yields stored items, and may repeat items to fill a batch."""
        if isinstance(outcome, Failure):
            self.report.has_unidentified_failure = True
            self.add(outcome)
        elif self._register_input(fields := self._select_fields(outcome.identity, outcome.metadata)):
            self.add(outcome._replace(identity=fields.identity, metadata=fields.columns))

    def add(self, outcome: Outcome) -> None:
        """Buffer the outcome of a pending item, and write a shard if the buffer is large or old enough."""
        if isinstance(outcome, Failure):
            self.report.failures.append(outcome)
        else:
            result = outcome if self.options.embeddings else outcome._replace(embeddings=None)
            self._buffer.append((result, RowFields(result.identity, result.metadata or {})))
            self._buffer_bytes += shards.ROW_OVERHEAD_BYTES + sum(getattr(value, "nbytes", 0) for value in result)
        age = time.time() - self._flush_time  # not monotonic time, which differs between the machines of one run
        if self._buffer_bytes >= self.options.shard_bytes or abs(age) >= self.options.shard_seconds:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            with self.editor.lock() as other_rows:
                if self._loader_rows is not None:
                    self._loader_rows.update(row._replace(id=row.corpus_id or row.id) for row in other_rows)
                self._write_buffer()
        self._buffer, self._buffer_bytes, self._flush_time = [], 0, time.time()

    def commit(self, reports: Sequence[RankReport]) -> RunSummary:
        """Finish the run, on one rank, once every rank has flushed."""
        deferred = [fields for report in reports for fields in report.deferred]
        repeated_count = sum(report.repeated_count for report in reports)
        if self._loader_rows is not None:
            distinct = list({fields.identity: fields for fields in deferred}.values())
            deferred, repeated_count = distinct, repeated_count + len(deferred) - len(distinct)
        prune = self.options.prune and all(r.is_exhausted and not r.has_unidentified_failure for r in reports)
        failures = sorted(failure for report in reports for failure in report.failures)
        with self.editor.lock():
            written, resumed, pruned = commit_inputs(self.editor, self.index, deferred, prune, self.options.shard_bytes)
            Table(["file", "cause"], failures).to_csv(self.editor.metadata_directory / "unreadable.csv")
        written += sum(report.appended_count for report in reports)
        if self.options.prune and not prune:
            _logger.warning("No row was pruned, because some inputs could not be listed.")
        if written and (missing := set(self.options.columns).difference(*(r.column_names for r in reports))):
            _logger.warning(f"No item has the column {min(missing)}, so it is empty.")
        return RunSummary(written, resumed + repeated_count, failures, pruned)

    def _select_fields(self, identity: Identity, metadata: Any) -> RowFields:
        if not (columns := select_columns(metadata, self.options.columns)):
            return RowFields(identity, columns)
        self.report.column_names.update(columns)
        return RowFields(identity._replace(columns_digest=hash_columns(columns)), columns)

    def _register_input(self, fields: RowFields) -> bool:
        """Defer an input if it may have a row, and return whether the model must run on it."""
        has_output = self.index.find_output(fields.identity) is not None
        if has_output or self.index.may_replace_row(fields.identity):
            self.report.deferred.append(fields)
        return not has_output

    def _write_buffer(self) -> None:
        staged, appended = [], []
        for result, fields in self._buffer:
            if self.index.may_replace_row(fields.identity):
                staged.append((result, fields))
            elif self._loader_rows is not None and fields.identity in self._loader_rows:
                self.report.repeated_count += 1
            else:
                appended.append((result, fields))
                if self._loader_rows is not None:
                    self._loader_rows.add(fields.identity)
        if staged:
            results, rows = zip(*staged, strict=True)
            self.editor.stage_outputs(shards.build_outputs(results), rows)
        if appended:
            results, rows = zip(*appended, strict=True)
            self.editor.append_rows(shards.build_outputs(results), rows)
            self.report.appended_count += len(rows)
