from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from hecopipe.plan import LayerCosts
from hecopipe.scheduler.planner import balanced_split, make_plan, wants_ring, without_noise
from hecopipe.spec import TrainSpec

GPT2 = LayerCosts(embedding_s=0.01, block_s=1.0, head_s=5.4)


def test_a_heavy_head_gets_a_stage_to_itself():
    assert balanced_split([GPT2] * 4, 12, ring=False) == [4, 4, 4, 0]
    assert balanced_split([GPT2] * 4, 12, ring=True) == [0, 4, 4, 4]
    assert balanced_split([GPT2] * 2, 12, ring=False) == [9, 3]


def test_timing_noise_does_not_move_the_cut_but_a_slow_device_does():
    def split(*block_costs):
        costs = without_noise([LayerCosts(0.0, each, 3 * each) for each in block_costs])
        return balanced_split(costs, 12, ring=False)

    assert split(1.0, 1.25, 0.8, 1.1) == split(1, 1, 1, 1)
    assert split(1.0, 3.0, 1.0, 1.0)[1] == 1


@given(st.lists(st.floats(0.5, 4), min_size=2, max_size=4), st.floats(0, 8), st.integers(4, 9))
def test_no_split_has_a_faster_slowest_stage(block_costs, head_blocks, blocks):
    costs = [LayerCosts(0.0, each, head_blocks * each) for each in block_costs]

    def slowest(split):
        loads = [count * cost.block_s for count, cost in zip(split, costs, strict=True)]
        return max(*loads, loads[-1] + costs[-1].head_s)

    counts = [range(1, blocks + 1)] * (len(costs) - 1) + [range(blocks + 1)]
    best = min(slowest(split) for split in product(*counts) if sum(split) == blocks)
    split = balanced_split(costs, blocks, ring=False)
    assert sum(split) == blocks
    assert slowest(split) <= best + 1e-9


def test_tied_embeddings_go_the_way_of_fewer_bytes():
    full = TrainSpec(full=True)
    assert wants_ring(full, 50257 * 768, 8 * 128 * 768)
    assert not wants_ring(full, 257 * 256, 16 * 128 * 256)
    assert not wants_ring(TrainSpec(), 50257 * 768, 8 * 128 * 768)


def test_a_ring_ends_where_it_began():
    plan = make_plan({"a": 1, "b": 2, "c": 1}, ring=True)
    assert plan.nodes == ["a", "b", "c"]
    assert plan.layers_of("a") == "embedding + block 0 + head"
    assert plan.layers_of("b") == "blocks 1-2"
    assert plan.neighbours_of("a") == ["b", "c"]
