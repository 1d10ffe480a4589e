"""Matching, unit scores, rate and rhythm measures, and the torchmetrics classes."""

import gc
import importlib
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pad_batch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_mutual_info_score, homogeneity_score
from test_syllabifier import Parent
from torchmetrics import MetricCollection

from findsylls import Syllabifier, Syllables, load_audio
from findsylls.evaluation.matching import LEVELS, ScoringOptions, align_level, compute_scores
from findsylls.evaluation.metrics import (
    AdjustedMutualInformation,
    BoundaryScore,
    LetterErrorRate,
    NearestNeighbour,
    NucleusScore,
    PairF1,
    SpanScore,
    TokenRate,
    UnitQuality,
    _find_sampler_repeats,
)
from findsylls.evaluation.references import Reference
from findsylls.evaluation.unit_scores import (
    Tokens,
    compute_adjusted_mutual_information,
    compute_nearest_neighbour_accuracy,
    compute_pair_f1,
    compute_unit_quality,
)
from findsylls.io.tiers import Interval
from findsylls.measures.rate import measure_rate
from findsylls.measures.rhythm import measure_rhythm


def make_reference(syllables, vowels=(), start=0.0, end=100.0):
    spans = [Interval(*span, ("ʃi", "ɾa", "ʒo")[index % 3]) for index, span in enumerate(syllables)]
    return Reference(start, end, spans, [Interval(*span, "a") for span in vowels])


def count_level(level, times, expected, **options):
    return align_level(level, np.reshape(times, (-1, 3)), expected, ScoringOptions(**options)).get_counts().tolist()


def sample_times(random, size=None):
    """Integer centiseconds, so that many distances equal the tolerance exactly."""
    edges = np.cumsum(random.integers(2, 13, 1 + (size or random.integers(0, 25))))
    times = np.stack([edges[:-1], edges[:-1] + 1, edges[1:]], 1)
    return times[random.random(len(times)) < 0.85]


def count_max_matching(allowed):
    return int(allowed[linear_sum_assignment(allowed, maximize=True)].sum())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matching_is_maximal(dtype):
    random = np.random.default_rng(0)
    for _ in range(300):
        actual, truth = sample_times(random), sample_times(random)
        actual[:, 2] += random.integers(0, 2) * random.integers(0, 9, len(actual))  # another tool's spans may overlap
        expected = make_reference(truth[:, ::2] / 100, truth[:, 1:] / 100)
        allowed = {
            "nucleus": (actual[:, None, 1] >= truth[:, 1] - 5) & (actual[:, None, 1] <= truth[:, 2] + 5),
            "boundary": np.abs(np.unique(actual[:, ::2])[:, None] - np.unique(truth[:, ::2])) <= 5,
            "span": (np.abs(actual[:, None, ::2] - truth[:, ::2]) <= 5).all(2),
        }
        for level in LEVELS:
            hits, insertions, deletions, substitutions = count_level(level, (actual / 100).astype(dtype), expected)
            assert hits == count_max_matching(allowed[level])
            assert (hits + substitutions + insertions, hits + substitutions + deletions) == allowed[level].shape


def test_matching_edge_cases():
    assert count_level("nucleus", [0, 0.2, 1], make_reference([], [(0.1, 0.18), (0.22, 0.3)])) == [1, 0, 1, 0]
    assert count_level("nucleus", [0, 0.14, 0.2, 0.2, 0.24, 1], make_reference([], [(0.1, 0.2), (0.2, 0.3)])) == [
        2,
        0,
        0,
        0,
    ]
    assert count_level("boundary", [1.04, 1.07, 1.10], make_reference([(1.0, 1.06)])) == [2, 0, 0, 0]
    assert count_level("boundary", [0, 0.1, 0.3, 0.1 + 0.2, 0.4, 0.55], make_reference([(0, 0.3), (0.3, 0.5)])) == [
        3,
        0,
        0,
        0,
    ]
    assert count_level("boundary", [0, 0.1, 0.5501], make_reference([(0, 0.5)])) == [1, 1, 1, 0]
    assert count_level("span", [5.0, 5.1, 5.2], make_reference([(0, 0.2)])) == [0, 1, 1, 0]
    assert count_level("span", [0.1, 0.2, 0.4], make_reference([(0, 0.2)])) == [0, 0, 0, 1]


def test_only_annotated_range_is_scored():
    times = [[0, 0.5, 1], [2, 2.1, 2.3], [7, 7.5, 8]]
    assert count_level("span", times, make_reference([(2, 2.3)], start=1.5, end=3)) == [1, 0, 0, 0]


def test_inside_speech_and_shift_options():
    expected = make_reference([(1.0, 1.2), (1.2, 1.5), (2.0, 2.4)])
    times = [[0.2, 0.3, 0.4], [0.9, 1.1, 1.28], [1.28, 1.4, 1.47], [2.2, 2.3, 2.6]]
    assert count_level("boundary", times, expected, inside_speech=True) == [0, 2, 1, 0]
    assert count_level("boundary", times, expected, inside_speech=True, shift=-0.035) == [1, 2, 0, 0]
    assert count_level("span", times[:2], expected, inside_speech=True, shift=-0.035) == [3, 0, 0, 0]
    assert count_level("span", [], make_reference([]), inside_speech=True, regions=True) == [0, 0, 0, 0]


def test_regions_accept_boundaries_in_consonants_except_at_pauses():
    expected = make_reference([(1.0, 1.2), (1.2, 1.7), (2.0, 2.4)], [(1.1, 1.2), (1.5, 1.6), (2.2, 2.3)])
    times = [[1.0, 1.1, 1.45], [1.45, 1.5, 1.7], [1.8, 2.2, 2.4]]
    assert [count_level(level, times, expected)[0] for level in LEVELS[1:]] == [3, 0]
    assert [count_level(level, times, expected, regions=True)[0] for level in LEVELS[1:]] == [4, 2]


def test_r_value_matches_published_value():
    hits = 7538  # of 10,000: ZeroSyl on LibriSpeech test
    actual = compute_scores(np.array([hits, round(hits / 0.6864) - hits, 10_000 - hits, 0]))
    assert (actual["f1"], actual["r_value"]) == pytest.approx((0.7185, 0.7457), abs=1e-4)


def make_tokens(units, labels, speakers=None):
    return Tokens(
        np.array(units), np.array(labels), np.array(labels if speakers is None else speakers), np.array(labels) >= 0
    )


def test_random_units_inflate_nmi_but_not_adjusted_mutual_information():
    random = np.random.default_rng(0)
    labels = random.zipf(1.3, 3000) % 400
    informative, uniform = np.where(random.random(3000) < 0.5, labels % 30, 0), random.integers(4000, size=3000)
    informative_scores, uniform_scores = (
        compute_unit_quality(make_tokens(units, labels), 1.0) for units in (informative, uniform)
    )
    name = "normalized_mutual_information"
    assert informative_scores[f"{name}_shuffled"] + 0.1 < informative_scores[name] < uniform_scores[name]
    assert uniform_scores[name] == pytest.approx(uniform_scores[f"{name}_shuffled"], abs=0.01)
    adjusted = [compute_adjusted_mutual_information(make_tokens(units, labels)) for units in (informative, uniform)]
    assert adjusted == pytest.approx(
        [adjusted_mutual_info_score(labels, units) for units in (informative, uniform)], abs=1e-6
    )
    assert adjusted[0] > 0.2 and abs(adjusted[1]) < 0.01


def test_cross_speaker_scores_on_worked_example():
    # Across speakers, the pairs (0, 2) and (1, 2) share a unit, and the pairs (0, 2) and (1, 3) a label.
    tokens = make_tokens(units=[5, 5, 5, 6, 7, 5], labels=[1, 2, 1, 2, 3, -1], speakers=[0, 0, 1, 1, 1, 1])
    assert compute_pair_f1(tokens) == pytest.approx(2 * 1 / (2 + 2))
    # Token 1 is nearest to 4, a mismatch. Label 3 has no other speaker, so token 4 is not a query.
    vectors = 100 + np.array([[9, 0], [-9, 1], [9, 1], [-1, 9], [-9, 0], [-9, 1]])
    assert compute_nearest_neighbour_accuracy(tokens, vectors) == 3 / 4


def test_rhythm_on_worked_example():
    """Syllables of 0.2, 0.4 and 0.2 s, a pause, and one of 0.3 s. The second and third vowels are adjacent."""
    times = np.array([[0.0, 0.15, 0.2], [0.2, 0.5, 0.6], [0.6, 0.65, 0.8], [1.5, 1.65, 1.8]])
    vowels = np.array([[0.1, 0.2], [0.4, 0.6], [0.6, 0.7], [1.6, 1.8]])
    actual = measure_rhythm(times, vowels, [(0, 2)])
    assert actual.npvi_syllables == pytest.approx(100 * 0.2 / 0.3)  # no pair spans the pause
    assert actual.varco_syllables == pytest.approx(100 * (0.0275 / 3) ** 0.5 / 0.275)
    # The vocalic intervals last 0.1, 0.3 and 0.2 s, and the consonantal ones 0.1, 0.2, 0.1 and 0.1 s.
    assert actual[2:] == pytest.approx((100, 50, 100 * 0.6 / 1.1, 0.05))
    assert measure_rhythm(times, None, [(0, 2)]) == (*actual[:2], None, None, None, None)
    assert measure_rhythm(times, vowels, [(1, 2)])[:4] == (None,) * 4


def test_unit_quality_on_worked_example_and_against_scikit_learn():
    tokens = np.array([[0, 7], [1, 7], [2, 8], [2, 8], [3, 8], [3, 9], [0, -1], [1, -1]])
    actual = compute_unit_quality(make_tokens(*tokens.T), seconds=2.0)
    assert (actual["one_label_per_unit"], actual["one_unit_per_label"]) == pytest.approx((5 / 6, 4 / 6))
    assert actual["normalized_mutual_information"] == pytest.approx(homogeneity_score(tokens[:6, 1], tokens[:6, 0]))
    assert actual["bits_per_second"] == 8


def test_rate_on_worked_example():
    times = np.array([[0.5, 0.6, 0.7], [0.8, 0.9, 1.0], [1.3, 1.5, 1.8], [3.0, 3.1, 3.2]])
    assert measure_rate(times, [(0, 2)]) == pytest.approx((3, 1.5, 3.0, 1, 0.3, 1.0, 1 / 3))
    assert measure_rate(times, [(0, 1.1), (2.9, 3.3)]) == pytest.approx((3, 2.0, 3 / 0.7, 0, 0.0, 0.7, 0.7 / 3))
    assert measure_rate(times, [(2, 3)]) == (0, 0.0, None, 0, 0.0, 0.0, None)


def make_examples(count):
    random = np.random.default_rng(3)
    pairs = [(sample_times(random, 20) / 100, sample_times(random, 20) / 100) for _ in range(count)]
    return [
        (actual, make_reference(truth[:, ::2], truth[:, 1:], end=3.0)._replace(speaker=str(index % 3)))
        for index, (actual, truth) in enumerate(pairs)
    ]


def compute_metrics(items, batch_size, **options):
    classes = (NucleusScore, BoundaryScore, SpanScore, TokenRate, LetterErrorRate)
    classes += (UnitQuality, AdjustedMutualInformation, PairF1, NearestNeighbour)
    metrics = MetricCollection([metric_class(**options) for metric_class in classes])
    for first in range(0, len(items), batch_size):
        actual, references = zip(*items[first : first + batch_size], strict=True)
        times, counts = pad_batch(actual, 0.0)
        units, letters = (times[..., 0] * 7).long() % 4, torch.tensor(list(map(ord, "ʃiɾaʒota"))).view(4, 2)
        metrics.update(
            Syllables(*times.unbind(2), counts, embeddings=(9 * times).sin(), units=units, letters=letters[units]),
            references,
        )
    return {name: value.item() for name, value in metrics.compute().items()}


def test_metrics_do_not_depend_on_batching():
    items = make_examples(7)
    scores = compute_metrics(items, 7)
    assert scores == compute_metrics(items, 1) == compute_metrics(items, 3)
    assert scores["span_hits"] == sum(count_level("span", *item)[0] for item in items) > 0
    assert scores["TokenRate"] == pytest.approx(sum(len(actual) for actual, _ in items) / 21)


def test_collection_separates_states_that_are_equal_after_first_batch():
    metrics = MetricCollection({"tight": BoundaryScore(0.01), "loose": BoundaryScore(0.05)})
    target = Syllables(*torch.tensor([[[1.0]], [[1.1]], [[1.2]]]), torch.tensor([1]))
    for error in (0.0, 0.03):
        metrics.update(target._replace(end=target.end + error), target)
    assert [int(metrics.compute()[f"{name}_boundary_hits"]) for name in ("tight", "loose")] == [3, 4]


@pytest.mark.parametrize("rank_count", [1, 2, 3, 8])
def test_sampler_repeats_are_found(rank_count):
    for size in range(1, 20):
        shards = [
            list(torch.utils.data.DistributedSampler(range(size), rank_count, rank)) for rank in range(rank_count)
        ]
        items = np.concatenate(shards)
        is_repeat = _find_sampler_repeats(np.arange(rank_count).repeat(len(shards[0])), items)
        assert sorted(items[~is_repeat]) == list(range(size))


def check_rank(rank):
    items = make_examples(5)
    for shards in ((items[:4], items[4:]), (items, []), ([], items)):
        assert compute_metrics(shards[rank], 2) == compute_metrics(items, 5, sync_on_compute=False)
    for count in (1, 4, 5):  # with an odd count, the sampler repeats an item
        shard = [items[index] for index in torch.utils.data.DistributedSampler(items[:count], shuffle=False)]
        expected = compute_metrics(items[:count], 5, sync_on_compute=False)
        assert compute_metrics(shard, 2) == pytest.approx(expected, nan_ok=True)

    parent = torch.nn.parallel.DistributedDataParallel(Parent(Syllabifier.from_preset(pooler="mean")))
    audio = load_audio(Path(__file__).parents[1] / "samples" / "speech.flac")[: 30_000 * rank + 100]
    for _ in range(2):  # rank 0 finds no syllables, and still receives the gradient of rank 1
        parent(*pad_batch([audio])).backward()
    assert parent.module.head.weight.grad.any()


def run_rank(rank, rendezvous_file):
    # Gloo's threads end only when the group is freed, and a thread that is running at exit aborts the process.
    # DDP would import this module later, and its default arguments would then keep the group alive.
    importlib.import_module("torch.distributed.nn")
    torch.distributed.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=2)
    group = weakref.ref(torch.distributed.group.WORLD)
    check_rank(rank)
    gc.collect()
    torch.distributed.destroy_process_group()
    assert group() is None


@pytest.mark.slow
def test_ddp_with_uneven_and_empty_shards(tmp_path):
    commands = [f"import test_scoring; test_scoring.run_rank({rank}, {str(tmp_path / 'store')!r})" for rank in (0, 1)]
    ranks = [subprocess.Popen([sys.executable, "-c", command], cwd=Path(__file__).parent) for command in commands]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
