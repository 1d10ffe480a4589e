"""Writing a token store, and making a codebook for one."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from findsylls import SAMPLE_RATE, InputError
from findsylls.data.discovery import CorpusIndex
from findsylls.io.outputs import check_model_directory, check_store_directory
from findsylls.io.results import Failure
from findsylls.jobs import distributed, models
from findsylls.jobs.runtime import RuntimeOptions, check_has_inputs, run_model

if TYPE_CHECKING:
    from findsylls.model.syllabifier import Syllabifier


class TokenizeResult(NamedTuple):
    """The summary of a run, over all its processes. Each input is written, resumed or a failure."""

    written: int  # inputs that got a new row, or whose row got new syllables
    resumed: int  # inputs whose syllables were already in their row
    failures: list[Failure]
    pruned: int  # rows that were removed
    rank: int  # of this process


def tokenize(
    source: Any,
    out: str | Path,
    model: models.ModelLike = None,
    *,
    embeddings: bool | None = None,
    columns: Sequence[str] = (),
    prune: bool = False,
    devices: int | None = None,
    nodes: int | None = None,
    batch_seconds: float | None = None,
    channel: int | None = None,
    sample_rate: int = SAMPLE_RATE,
    runtime_options: RuntimeOptions | None = None,
) -> TokenizeResult:
    """Write syllables, embeddings and units to the store `out`, or resume it.

    A store keeps its own `embeddings`, `columns` and `channel`, so they need not be repeated.

    Args:
        source: files, directories, globs, manifests or shards; a data set; or waveforms. See `CorpusIndex`.
        model: by default the store's own, and for a new store `jobs.models.DEFAULT_TOKENIZE_PRESET`. One without a
            pooler gets the mean.
        embeddings: whether to store them. The default for a new store is true.
        columns: the corpus's columns to keep, such as "text" and "speaker".
        prune: remove the rows that are not among the inputs.
        devices, nodes: processes on each machine, and machines. By default what torchrun or SLURM started, or one.
        batch_seconds: the maximum padded audio in a batch. The default suits the device.
        sample_rate: of waveforms that do not state their own.
    """
    from findsylls.inference.loop import check_batch_seconds
    from findsylls.store.session import StoreOptions
    from findsylls.store.writer import TokenStore

    check_batch_seconds(batch_seconds)
    runtime_options, store = runtime_options or RuntimeOptions(), TokenStore(out)
    corpus = CorpusIndex(source, sample_rate, allow_overlap=True)
    check_has_inputs(corpus)
    check_store_directory(store.directory, [*corpus.paths, *models.get_model_files(model)])
    uses_stored_model = models.to_model_spec(model) == models.ModelSpec() and bool(store.list_shards())
    options = store.resolve_options(StoreOptions(embeddings, columns, prune=prune))
    device = models.select_model_device(model, runtime_options.device)
    loaded = store.load_model() if uses_stored_model else models.load_token_model(model, bool(options.embeddings))
    original_device, (devices, nodes) = loaded.device, distributed.get_process_counts(devices, nodes)
    try:
        if devices * nodes > 1:
            from findsylls.corpus.predict import Recordings, StoreWriter

            recordings, writer = Recordings(corpus, batch_seconds, channel), StoreWriter(out, **asdict(options))
            rank = distributed.predict_distributed(
                loaded, recordings, writer, device.type, devices, nodes, runtime_options
            )
            return TokenizeResult(writer.written, writer.resumed, writer.failures, writer.pruned, rank)
        session = store.start_session(loaded, options, channel)
        items = session.iter_pending_items(corpus)
        new_count = sum(file not in session.index.files for file, _ in corpus.items)
        item_count = (corpus.get_item_count() and new_count) or None
        for outcome in run_model(
            loaded.to(device), items, runtime_options, item_count, batch_seconds=batch_seconds, ordered=False
        ):
            session.add(outcome)
        session.flush()
        return TokenizeResult(*session.commit([session.report]), rank=0)
    finally:
        loaded.to(original_device)


def fit_units(
    store: str | Path,
    units: int,
    out: str | Path | None = None,
    *,
    spherical: bool = False,
    clusters: int | None = None,
    collapse_silence: bool = False,
    passes: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
) -> "Syllabifier":
    """Cluster a store's embeddings, and return its model with the new codebook. `out` is a directory to save it in.

    The other arguments are those of `findsylls.codebook.kmeans.fit_codebook`.
    """
    from findsylls.codebook.kmeans import fit_codebook
    from findsylls.store.writer import TokenStore

    if out is not None:
        check_model_directory(Path(out), overwrite, [store])
    token_store = TokenStore(store)
    model = token_store.load_model()
    if collapse_silence and not getattr(model.segmenter, "covers_pauses", False):
        raise InputError(
            f"--collapse-silence would merge speech: {type(model.segmenter).__name__} gives pauses no segments of "
            "their own. It needs a segmenter with covers_pauses = True, such as MinCut, LeastSquares or BoundaryPeaks."
        )
    codebook = fit_codebook(
        token_store.iter_embeddings,
        units,
        spherical=spherical,
        clusters=clusters,
        collapse_silence=collapse_silence,
        passes=passes,
        source=model.get_embedding_source(),
        device=models.select_device(device),
        seed=seed,
    )
    return _replace_codebook(model, codebook, out)


def import_units(
    centroids: str | Path,
    model: models.ModelLike,
    out: str | Path | None = None,
    *,
    merge: str | Path | None = None,
    silences: str | Path | None = None,
    spherical: bool = False,
    overwrite: bool = False,
) -> "Syllabifier":
    """Add a published codebook to a model. `out` is a directory to save the result in.

    The other arguments are those of `findsylls.codebook.import_codebook`.
    """
    import torch

    from findsylls.codebook import import_codebook

    if out is not None:
        check_model_directory(Path(out), overwrite, [centroids, merge, silences, *models.get_model_files(model)])
    syllabifier = models.load_token_model(model).replace(codebook=None)
    codebook = import_codebook(centroids, merge, silences, spherical, syllabifier.get_embedding_source())
    channels = syllabifier(torch.zeros(SAMPLE_RATE, device=syllabifier.device)).embeddings.size(2)
    if channels != codebook.channels:
        raise InputError(
            f"{centroids}: its centroids have {codebook.channels} channels, and the model's embeddings {channels}."
        )
    return _replace_codebook(syllabifier, codebook, out)


def _replace_codebook(model: "Syllabifier", codebook: Any, out: str | Path | None) -> "Syllabifier":
    model = model.replace(codebook=codebook)
    if out is not None:
        model.save_pretrained(out)
    return model
