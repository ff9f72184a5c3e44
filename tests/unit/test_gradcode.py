"""The schemes, through the same work queues and decoders that the services run."""

from collections import Counter
from itertools import combinations, islice, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.bench.coding.stragglers import Stragglers
from hecopipe.bench.coding.timeline import Timeline
from hecopipe.bench.coding.trials import SCHEMES
from hecopipe.gradcode.decoder import EvaluationScheme, make_decoder
from hecopipe.gradcode.messages import (
    PartitionResult,
    RequestEnd,
    Task,
    Term,
    WorkRequest,
    WorkResult,
)
from hecopipe.gradcode.ranks import next_assignment, rotated
from hecopipe.gradcode.schemes import make_scheme
from hecopipe.gradcode.work_queue import WorkQueue

PGC = ["pgc-fr", "pgc-cr", "pgc-fresh"]
SMALL = [(n, s) for n in range(1, 9) for s in range(n)]


def partition_weights(scheme, answered):
    """Return each partition's weight in the decoded gradient, times n: 1 in an exact mean."""
    weights = np.zeros(scheme.n)
    for rank, weight in scheme.weigh(answered).items():
        for term in scheme.terms(rank, 1):
            weights[term.partition] += weight * term.coefficient
    return weights * scheme.n


def steps_of(name, n, s, duration, count):
    timeline = Timeline(make_scheme(name, n, s), duration)
    return list(islice(timeline, count)), timeline.workers


@pytest.mark.parametrize("name", ["gc-fr", "gc-cr"])
@pytest.mark.slow
def test_gc_recovers_the_exact_gradient_from_every_set_of_survivors(name):
    for n, s in [(n, s) for n, s in SMALL if name == "gc-cr" or n % (s + 1) == 0] + [(12, 3)]:
        scheme = make_scheme(name, n, s)
        for survivors in combinations(range(n), n - s):
            assert partition_weights(scheme, survivors) == pytest.approx(np.ones(n), abs=1e-9)


def test_gc_cr_amplifies_rounding_little_enough_for_fp32():
    scheme = make_scheme("gc-cr", 12, 3)
    norms = [np.linalg.norm([*scheme.weigh(s).values()]) for s in combinations(range(12), 9)]
    assert max(norms) * np.sqrt(12) < 200  # dgd's is 1
    assert scheme.weigh(range(8)) is None


@pytest.mark.parametrize("name", ["gc-fr", "pgc-fr"])
def test_fr_decodes_as_soon_as_each_group_has_answered(name):
    scheme = make_scheme(name, 6, 2)
    assert [scheme.holds(rank) for rank in (0, 2, 3)] == [[0, 1, 2], [0, 1, 2], [3, 4, 5]]
    assert (scheme.weigh([0, 1, 2]), scheme.awaited([1])) == (None, [3, 4, 5])
    assert scheme.weigh([1, 0, 4]) == {1: 1 / 6, 4: 1 / 6}


def test_dgd_waits_for_all_and_is_sgd_for_the_first():
    assert make_scheme("dgd", 4, 2).weigh([3, 1, 0]) is None
    assert make_scheme("dgd", 4, 2).weigh([3, 1, 0, 2]) == dict.fromkeys(range(4), 1 / 4)
    assert make_scheme("is-sgd", 4, 2).weigh([3, 1, 0]) == {3: 1 / 2, 1: 1 / 2}


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_is_gc_averages_a_largest_set_that_shares_no_partition(copies):
    for n, s in [(n, s) for n, s in SMALL if n >= copies]:
        scheme = make_scheme("is-gc", n, s, copies)
        for first in combinations(range(n), n - s):
            largest = max(
                size
                for size in range(1, len(first) + 1)
                for some in combinations(first, size)
                if len({p for rank in some for p in scheme.holds(rank)}) == size * copies
            )
            weights = partition_weights(scheme, first)
            assert weights[weights > 0] == pytest.approx(
                [n / (largest * copies)] * largest * copies
            )


def test_pgc_cr_is_unbiased_and_amplifies_less_than_twice():
    for n, s in [*SMALL, (12, 1), (12, 2), (12, 3)]:
        scheme = make_scheme("pgc-cr", n, s)
        weights = np.array([partition_weights(scheme, a) for a in combinations(range(n), n - s)])
        assert weights.mean(axis=0) == pytest.approx(np.ones(n))
        assert weights.max() == pytest.approx(n / max(n - s, s + 1))
        assert weights.max() < 2


@pytest.mark.parametrize(
    ("name", "first", "later"),
    [("dgd", 1, 1), ("is-sgd", 1, 1), ("gc-fr", 3, 3), ("gc-cr", 3, 3), ("is-gc", 2, 2),
     ("pgc-fr", 3, 1), ("pgc-cr", 3, 1), ("pgc-fresh", 1, 1)],
)  # fmt: skip
def test_gradients_per_worker_and_step(name, first, later):
    steps, workers = steps_of(name, 6, 2, lambda *_: 1.0, 12)
    assert [step.ends_at for step in steps] == [first + later * index for index in range(12)]
    for worker in workers:
        assert [worker.begun[step] for step in range(1, 13)] == [first, *[later] * 11]


def test_pgc_fresh_rotates_through_its_partitions():
    scheme = make_scheme("pgc-fresh", 5, 2)
    assert [scheme.terms(4, step) for step in (3, 4, 5)] == [(Term(4),), (Term(0),), (Term(1),)]


@pytest.mark.parametrize("name", PGC)
@pytest.mark.slow
def test_pgc_converges_geometrically_to_a_neighbourhood_that_shrinks_with_the_rate(name):
    random = np.random.default_rng(0)
    curvatures, centres = random.uniform(0.5, 1.5, (6, 8)), random.normal(size=(6, 8))
    optimum = (curvatures * centres).sum(axis=0) / curvatures.sum(axis=0)
    steps, _ = steps_of(name, 6, 2, Stragglers("exponential", 2, 0).duration, 4000)
    noise = random.normal(size=(len(steps), 6, 8))

    def distances(lr):
        path = [optimum + 1e4]
        for step in steps:
            gradient = sum(
                weight * (curvatures[p] * (path[at - 1] - centres[p]) + noise[at - 1, p])
                for (p, at), weight in step.weights.items()
            )
            path.append(path[-1] - lr * gradient)
        return np.linalg.norm(np.array(path) - optimum, axis=1)

    radii = []
    for lr in (0.08, 0.02, 0.005):
        distance = distances(lr)
        radii.append(np.sqrt(np.mean(distance[3000:] ** 2)))
        slowest_rate = 1 - lr * curvatures.mean(axis=0).min() / 1.5
        bound = 2 * distance[0] * slowest_rate ** np.arange(len(distance)) + 3 * radii[-1]
        assert (distance <= bound).all()
    assert radii[2] < 0.7 * radii[1] < 0.7**2 * radii[0] < 0.5


@given(st.sampled_from(SCHEMES[1:]), st.integers(0, 10**6), st.sets(st.integers(0, 5), max_size=2))
@pytest.mark.slow
def test_s_workers_may_freeze_at_any_time_and_staleness_is_bounded(name, seed, frozen):
    delays = Stragglers("exponential", 0, seed)

    def duration(worker, step, nth):
        is_frozen = worker in frozen and step > seed % 20
        return 1e9 if is_frozen else delays.duration(worker, step, nth) ** 2

    steps, _ = steps_of(name, 6, 2, duration, 40)
    assert steps[-1].ends_at < 1e9
    assert max(step.staleness for step in steps) <= (6 if name in PGC else 0)
    assert all(sum(step.weights.values()) == pytest.approx(1) for step in steps)


@pytest.mark.parametrize("name", ["is-sgd", "gc-cr", *PGC])
def test_the_data_of_workers_that_are_always_slow(name):
    steps, _ = steps_of(name, 6, 2, lambda worker, *_: 1e9 if worker < 2 else 1.0, 12)
    trained = {partition for partition, _ in steps[-1].weights}
    assert trained == set(range(2 if name == "is-sgd" else 0, 6))


def answer(decoder, request, *ranks):
    for task in (request.duties[rank] for rank in ranks):
        parts = tuple(PartitionResult(term.partition, request.step) for term in task.terms)
        decoder.accept(WorkResult(request.round, request.step, task.seat, parts))


def test_the_table_takes_late_results_but_waits_for_new_ones():
    decoder = make_decoder(make_scheme("pgc-fresh", 3, 1))
    first = decoder.begin(1, 1)
    answer(decoder, first, 0, 1)
    assert decoder.decode().stragglers == (2,)
    second = decoder.begin(2, 2)
    answer(decoder, first, 2)
    answer(decoder, second, 1)
    assert (decoder.decode(), decoder.awaited()) == (None, [0, 2])
    answer(decoder, second, 2)
    decoded = decoder.decode()
    assert [(part.partition, part.step) for part in decoded.fresh_parts] == [(0, 1), (1, 2), (2, 2)]
    assert ([weight for weight, _ in decoded.weighted], decoded.staleness) == ([1 / 3] * 3, 1)


def test_an_overdue_entry_is_asked_of_a_holder_that_has_answered():
    decoder = make_decoder(make_scheme("pgc-fresh", 4, 1))
    for step in range(1, 6):  # whoever has partition 0 in a step is late in it
        request = decoder.begin(step, step)
        answer(decoder, request, *(t.seat for t in request.duties if t.terms != (Term(0),)))
        assert (decoder.decode() is None) == (step == 5)
    assert decoder.extra_tasks() == [Task(0, (Term(0),), drops_when_late=True)]
    assert (decoder.extra_tasks(), decoder.awaited()) == ([], [0, 3])
    decoder.accept(WorkResult(5, 5, 0, (PartitionResult(0, 5),)))
    assert decoder.decode().staleness == 0


def test_evaluation_gets_every_share_whoever_is_gone():
    for gone in combinations(range(5), 2):
        decoder = make_decoder(EvaluationScheme(5, 2))
        answer(decoder, decoder.begin(1, 1), *(rank for rank in range(5) if rank not in gone))
        for task in decoder.extra_tasks():
            assert task.seat not in gone
            part = PartitionResult(task.terms[0].partition, 1)
            decoder.accept(WorkResult(1, 1, task.seat, (part,)))
        assert [part.partition for part in decoder.decode().fresh_parts] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("terms", "finishes", "is_sent"),
    [({}, False, False), ({"reuse_steps": 4}, True, False), ({"late_steps": 4}, True, True)],
)
def test_a_late_gradient_is_finished_only_where_it_is_of_use(terms, finishes, is_sent):
    work_queue = WorkQueue()
    work_queue.receive(WorkRequest(1, 1, (Task(0, (Term(0),)),), **terms))
    assert (bool(work_queue.take()), work_queue.next_partition()) == (True, 0)
    work_queue.receive(WorkRequest(2, 2, (Task(0, (Term(1),)),), **terms))
    work_queue.on_request_end(RequestEnd(3, 3))
    assert work_queue.is_worth_finishing == finishes
    work_queue.on_computed(0)
    assert bool(work_queue.finished_task()) == is_sent
    assert work_queue.take()
    assert work_queue.next_partition() is None  # step 2 is skipped


def test_ranks_are_handed_on_evenly_and_come_back_to_a_newcomer():
    scheme = make_scheme("pgc-cr", 6, 1)

    def settle(assigned, workers):
        while move := next_assignment(scheme, assigned, workers):
            assigned[move[0]] = move[1]
        return assigned

    for lost in permutations("abcdef", 2):
        left = [name for name in "abcdef" if name not in lost]
        assigned = settle({i: name for i, name in enumerate("abcdef") if name in left}, left)
        assert sorted(Counter(assigned.values()).values()) == [1, 1, 2, 2]
        assert sorted(settle(assigned, [*left, "g", "h"]).values()) == [*left, "g", "h"]
    assert next_assignment(scheme, dict(enumerate("abcde")), "abcde") == (5, "b")  # not a neighbour
    assert next_assignment(scheme, {}, []) is None


def test_a_worker_with_two_ranks_serves_each_first_in_turn():
    tasks = [Task(0, ()), Task(3, ())]
    turns = [[(t.seat, t.drops_when_late) for t in rotated(tasks, step)] for step in (1, 2)]
    assert turns == [[(3, False), (0, True)], [(0, False), (3, True)]]
