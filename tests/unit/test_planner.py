from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.core.errors import HecopipeError
from hecopipe.scheduler.planner.cuts import balanced_split, inherited_split, make_plan, wants_ring
from hecopipe.scheduler.planner.forecast import compare
from hecopipe.scheduler.planner.problem import Problem, even_nodes, even_paths
from hecopipe.scheduler.planner.revision import Drift, judge_move
from hecopipe.scheduler.planner.search import best_plan
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.plan import Capacity, PathSpeed, Weights
from hecopipe.schema.spec import TrainSpec

GPT2 = Weights(12, 768, 39_400_000, 7_100_000, 38_600_000, tied=38_600_000)
MINI = Weights(4, 256, 98_560, 790_000, 66_304, tied=65_792)
WIFI, WIRE = PathSpeed(20, 0.02), PathSpeed(1e6, 0)


def node(slowness=1.0, head_blocks=5.4, **more):
    block_s = 1e-4 * slowness
    return Capacity(0.0, block_s, head_blocks * block_s, **({"call_tokens": 20} | more))


def problem(*capacities, path=WIRE, paths=(), **changes):
    nodes = {n: replace(c, machine=c.machine or n) for n, c in zip("abcdefgh", capacities)}  # noqa: B905
    speeds = dict.fromkeys(map(frozenset, combinations(nodes, 2)), path)
    speeds |= {frozenset(pair): speed for pair, speed in dict(paths).items()}
    return replace(Problem(GPT2, 16, 128, False, False, 3, 2, nodes, speeds), **changes)


def blocks(plan):
    return {n: sum(s.end - s.start for s in plan.segments_of(n)) for n in plan.nodes}


def test_a_heavy_head_gets_a_stage_to_itself():
    assert blocks(best_plan(problem(*[node()] * 4))) == {"a": 4, "b": 4, "c": 4, "d": 0}
    assert blocks(best_plan(problem(*[node()] * 4, ring=True))) == {"a": 0, "b": 4, "c": 4, "d": 4}
    assert blocks(best_plan(problem(node(), node()))) == {"a": 9, "b": 3}


def test_a_device_three_times_slower_gets_fewer_blocks_and_not_the_head():
    uneven = problem(node(), node(3))
    plan = best_plan(uneven)
    assert (plan.nodes, blocks(plan)) == (["b", "a"], {"b": 4, "a": 8})
    assert step_seconds(uneven, best_plan(uneven, {"a": 6, "b": 6})) > 2 * step_seconds(
        uneven, plan
    )


def test_a_manual_split_and_microbatch_count_are_honoured():
    plan = best_plan(problem(node(), node(3)), {"a": 1, "b": 11}, 3)
    assert (list(blocks(plan).items()), plan.microbatches) == ([("a", 1), ("b", 11)], 3)


def test_two_nodes_with_a_bad_link_between_them_are_not_neighbours():
    order = best_plan(problem(*[node()] * 4, path=WIFI, paths={"bc": PathSpeed(1, 0.05)})).nodes
    assert abs(order.index("b") - order.index("c")) > 1


def test_nodes_that_swap_tied_gradients_need_a_good_link_too():
    posed = problem(*[node()] * 4, path=WIFI, paths={"ad": PathSpeed(0.02, 8)}, full=True)
    order = best_plan(replace(posed, weights=MINI)).nodes
    assert abs(order.index("a") - order.index("d")) == 2


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        (WIRE, {}, "abcdefgh"),
        (PathSpeed(8, 0.02), {}, "aceg"),
        (PathSpeed(8, 0.02), {"pipeline": True}, "abcdefgh"),
    ],
)
def test_on_a_crowded_channel_the_faster_half_of_many_nodes_is_chosen(path, options, expected):
    posed = problem(*[node(), node(1.5)] * 4, path=path, rows=64)
    way = compare(posed, TrainSpec(**options), list(posed.nodes), {}, 0).way("pipeline")
    assert "".join(sorted(place.node for place in way.places)) == expected


def chosen_layout(*capacities, path, steps=1000, uplink=None, spec=None, **changes):
    posed = problem(
        *capacities, path=path, weights=replace(GPT2, adapter=12_288), rank=8, **changes
    )
    uplinks = dict.fromkeys(posed.nodes, uplink or path)
    forecast = compare(posed, spec or TrainSpec(), list(posed.nodes), uplinks, 2**40, steps=steps)
    return forecast.way(forecast.best)


def test_a_slow_link_gets_local_steps_only_in_a_run_like_those_measured():
    def options(**changes):
        changes = {"path": PathSpeed(2, 0.02), "may_take_local_steps": True} | changes
        return chosen_layout(*[node(10)] * 4, **changes).options

    assert options() == {"workers": 4, "local_steps": "auto"}
    assert options(path=WIRE) in ({"stages": 4}, {"workers": 4, "scheme": "dgd"})
    for changes in ({"may_take_local_steps": False}, {"steps": 8}, {"spec": TrainSpec(lr=2e-3)}):
        assert "local_steps" not in options(**changes)


def test_a_model_that_needs_two_devices_gets_replicas_of_two_stages():
    nodes = [node(10, budget_bytes=480_000_000)] * 8
    way = chosen_layout(*nodes, path=PathSpeed(20, 0.02), rows=8, may_take_local_steps=True)
    assert way.options == {"workers": 4, "stages": 2, "local_steps": "auto"}
    assert all(place.need_bytes <= place.room_bytes for place in way.places)


def test_every_layout_of_like_devices_uses_them_all():
    posed = problem(*[node()] * 4)
    ways = compare(posed, TrainSpec(), list(posed.nodes), dict.fromkeys(posed.nodes, WIRE), 2**40)
    assert [len(way.places) for way in ways.ways] == [1, 4, 4, 4]


def test_a_weak_device_is_left_out():
    way = chosen_layout(node(), node(), node(40), node(), path=WIRE, rows=12)
    assert sorted(place.node for place in way.places) == ["a", "b", "d"]


def test_the_cuts_leave_room_for_the_microbatches_that_were_asked_for():
    kept = {"kept_bytes": 50_000}
    posed = problem(node(budget_bytes=570_000_000, **kept), node(**kept))
    assert blocks(best_plan(posed)) == {"a": 9, "b": 3}
    whole = best_plan(posed, microbatches=1)
    assert not posed.memory_short(whole)
    assert blocks(whole)["a"] < 9


def test_a_long_chain_of_nodes_is_found():
    chain = "acebdf"
    near = {chain[i : i + 2]: WIFI for i in range(5)}
    order = best_plan(problem(*[node()] * 6, path=PathSpeed(0.5, 0.05), paths=near)).nodes
    assert "".join(order) in (chain, chain[::-1])


def test_noise_in_timings_moves_nothing():
    noisy = problem(node(1.0), node(1.25), node(0.8), node(1.1)).nodes
    assert len({each.block_s for each in even_nodes(noisy).values()}) == 1
    assert even_nodes(problem(node(), node(), node(3)).nodes)["c"].block_s == node(3).block_s
    ab, bc, cd, ad = map(frozenset, ("ab", "bc", "cd", "ad"))
    paths = even_paths(
        {ab: WIFI, bc: PathSpeed(26, 0.025), cd: PathSpeed(2, 0.02)}, (ab, bc, cd, ad)
    )
    assert paths[ab] == paths[bc] == paths[ad] != paths[cd]


@given(st.lists(st.floats(0.5, 4), min_size=2, max_size=4), st.floats(0, 8), st.integers(4, 9))
def test_no_split_has_a_faster_slowest_stage(slownesses, head_blocks, count):
    nodes = [node(each, head_blocks) for each in slownesses]
    posed = problem(*nodes, weights=replace(GPT2, blocks=count))

    def slowest(split):
        loads = [n * each.block_s for n, each in zip(split, nodes, strict=True)]
        return max(*loads, loads[-1] + nodes[-1].head_s)

    counts = [range(1, count + 1)] * (len(nodes) - 1) + [range(count + 1)]
    best = min(slowest(split) for split in product(*counts) if sum(split) == count)
    split = list(balanced_split(posed, list(posed.nodes)).values())
    assert sum(split) == count
    assert slowest(split) <= best + 1e-12


def test_on_free_links_a_step_takes_what_the_textbook_says():
    posed = problem(*[node(200, head_blocks=0, call_tokens=0)] * 4)
    plan = make_plan(dict.fromkeys("abcd", 3), ring=False, microbatches=8, per_stage=1)
    assert step_seconds(posed, plan) == pytest.approx((8 + 3) * 3 * 256 * 2e-2, rel=2e-3)


def test_overlapped_steps_take_the_slowest_stages_time():
    posed = problem(*[node(200, head_blocks=0, call_tokens=0)] * 4)
    plan = make_plan(dict.fromkeys("abcd", 3), ring=False, microbatches=8, staleness=1)
    assert step_seconds(posed, plan) == pytest.approx(8 * 3 * 256 * 2e-2, rel=2e-3)


def test_steps_overlap_only_where_they_may_and_it_pays_and_fits():
    def staleness(capacity=None, **changes):
        return best_plan(problem(*[capacity or node()] * 4, **changes)).staleness

    assert (staleness(), staleness(may_lag=True)) == (0, 1)
    assert not staleness(node(machine="one", slots=1), may_lag=True)
    assert not staleness(node(memory_bytes=900_000_000), may_lag=True, full=True)


def test_a_head_is_shared_where_whole_blocks_cannot_balance_it():
    def plan(head_blocks):
        return best_plan(problem(*[node(10, head_blocks)] * 4, may_lag=True, may_share_head=True))

    assert [plan(1).layers_of(each).endswith("head") for each in "abcd"] == [1, 0, 0, 1]
    assert not plan(4).shares_head


def test_few_rows_are_sliced_unless_blocks_recompute():
    posed = problem(
        *[node(head_blocks=0.5, call_tokens=4)] * 4, rows=1, seq_len=512, slice_counts=(1, 2, 4, 8)
    )
    whole, sliced = best_plan(replace(posed, slice_counts=(1,))), best_plan(posed)
    assert step_seconds(posed, sliced) < step_seconds(posed, whole) / 2
    assert best_plan(replace(posed, recompute=True)).slices == 1


def test_on_a_link_that_may_fade_as_much_is_in_flight_as_fits():
    def in_flight(path, **memory):
        posed = problem(*[node(10, kept_bytes=50_000, **memory)] * 4, path=path, staleness=1)
        plan = best_plan(posed, microbatches=8)
        assert not posed.memory_short(plan)
        return plan.segments[2].in_flight

    assert in_flight(WIRE) < in_flight(WIFI, memory_bytes=1_300_000_000) < in_flight(WIFI) == 16


def test_the_schedule_follows_overhead_delay_and_shared_processors():
    def plan(capacity=None, **changes):
        return best_plan(problem(*[capacity or node()] * 4, **changes))

    assert plan(node(call_tokens=600)).microbatches < plan().microbatches
    assert plan(node(machine="one", slots=2)).microbatches < plan().microbatches
    far = plan(path=PathSpeed(1000, 0.3))
    assert far.segments[0].in_flight > plan().segments[0].in_flight


def test_a_node_that_is_short_of_memory_gets_less():
    posed = problem(node(), node(memory_bytes=70_000_000, kept_bytes=5000), node(), node())
    plan = best_plan(posed)
    assert blocks(plan)["b"] <= 2
    assert not posed.memory_short(plan)


def test_memory_bounds_the_microbatches_in_flight_and_then_calls_for_recomputing():
    tight = node(memory_bytes=440_000_000, kept_bytes=100_000)
    posed = problem(*[tight] * 4)
    plan = best_plan(posed, {"a": 4, "b": 4, "c": 4, "d": 0})
    assert not posed.memory_short(plan)
    assert posed.memory_short(replace(plan, recompute=False))
    roomier = problem(*[replace(tight, memory_bytes=560_000_000)] * 4)
    plan = best_plan(roomier, {"a": 4, "b": 4, "c": 4, "d": 0})
    assert (plan.segments[0].in_flight, plan.recompute) == (4, False)


def test_copies_of_the_weights_count_for_each_microbatch_in_flight():
    plain, copying = problem(*[node()] * 4), problem(*[node(copied_bytes=1000)] * 4)
    plan = best_plan(plain, {"a": 4, "b": 4, "c": 4, "d": 0})

    def copies(plan, name):
        return (copying.memory_bytes(plan, name) - plain.memory_bytes(plan, name)) // 1000

    assert [copies(plan, name) for name in "ad"] == [4 * plan.segments[0].in_flight, 0]
    assert [copies(replace(plan, recompute=True), name) for name in "ad"] == [1, 0]


def test_a_model_that_fits_nowhere_is_refused_with_the_figures():
    posed = problem(*[node(machine="one", memory_bytes=400_000_000)] * 2)
    with pytest.raises(HecopipeError, match=r"a, b would need 662 MB and there is 400 MB"):
        best_plan(posed)


def test_tied_embeddings_go_the_way_of_fewer_bytes():
    assert wants_ring(TrainSpec(full=True), GPT2, 128)
    assert not wants_ring(TrainSpec(full=True, batch_size=16), MINI, 128)
    assert not wants_ring(TrainSpec(), GPT2, 128)
    assert not wants_ring(TrainSpec(full=True, split=(4, 4, 4, 0)), GPT2, 128)


def test_a_ring_ends_where_it_began():
    plan = make_plan({"a": 1, "b": 2, "c": 1}, ring=True)
    assert plan.nodes == ["a", "b", "c"]
    assert plan.layers_of("a") == "embedding + block 0 + head"
    assert plan.layers_of("b") == "blocks 1-2"
    assert plan.neighbours_of("a") == ["b", "c"]


def test_only_a_change_that_lasts_calls_for_a_new_plan():
    drift = Drift()

    def run(seconds, slowness):
        for _ in range(round(seconds / slowness)):
            drift.add(100, slowness, {"a": 0.5, "b": 0.5 * slowness})

    run(90, 1)
    run(20, 3)
    run(100, 1)
    assert not drift.changed
    run(70, 3)
    assert drift.changed == {"node b", "the pipeline"}


def test_weights_move_only_when_the_gain_repays_it():
    old = best_plan(problem(node(), node()))
    slowed = problem(node(3), node(), path=WIFI, full=True)
    new = best_plan(slowed)
    assert judge_move(slowed, old, new, 10_000, 5, trained_share=1).moves
    assert not judge_move(slowed, old, new, 50, 5, trained_share=1).moves
    assert judge_move(replace(slowed, full=False), old, new, 50, 5, trained_share=0.02).moves
    assert not judge_move(slowed, new, new, 10**9, 0, trained_share=0).moves


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("abcd", {"b": 4, "a": 2, "c": 4, "d": 2}),
        ("acd", {"a": 6, "c": 4, "d": 2}),
        ("abd", {"b": 4, "a": 4, "d": 4}),
        ("bd", {"b": 6, "d": 6}),
        ("ab", {"b": 4, "a": 8}),
        ("abdx", {"b": 4, "a": 2, "x": 4, "d": 2}),
        ("abcdx", None),
    ],
)
def test_survivors_keep_their_blocks_and_their_order(nodes, expected):
    split = inherited_split(make_plan({"b": 4, "a": 2, "c": 4, "d": 2}, ring=True), nodes)
    assert (split and list(split.items())) == (expected and list(expected.items()))
