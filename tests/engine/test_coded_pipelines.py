"""Coded workers that are pipelines."""

import pytest

from hecopipe.schema.status import ClusterStatus
from hecopipe.training.base_stage import BaseStage
from support.virtual.jobs import LOSSLESS, OFTEN

EXACT = LOSSLESS | {"stages": 2, "steps": 6}


def replicas(summary):
    return {"".join(sorted(each["replica"])) for each in summary["workers"] if each["replica"]}


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ("abcd", {"workers": 2, "scheme": "dgd"}),
        ("abcdef", {"workers": 3, "scheme": "dgd"}),
        ("abcdef", {"workers": 3, "scheme": "gc-cr"}),
        ("abcd", {"workers": 2, "scheme": "gc-fr", "split": (3, 0)}),
    ],
)
def test_an_exact_scheme_gives_the_weights_of_one_process(virtual, finish_exactly, nodes, options):
    virtual.start_all(nodes).submit(**EXACT, **options)
    summary = finish_exactly()
    assert summary["replicas"] == len(replicas(summary)) == options["workers"]
    assert 32 <= summary["bits_per_value"]["activations"] < 34


@pytest.mark.parametrize("split", [(2, 1), (3, 0)])
def test_tied_embeddings_get_the_gradients_of_both_ends(virtual, finish_exactly, split):
    virtual.start_all("abcd").submit(**EXACT, workers=2, scheme="dgd", split=split, full=True)
    finish_exactly()


def test_a_spare_takes_a_dead_stages_place_and_the_scheduler_may_die(virtual, finish_exactly):
    virtual.start_all("abcde").submit(**EXACT | {"steps": 24}, **OFTEN, workers=2, scheme="dgd")
    virtual.next_steps(2)
    kept = virtual.job.status.holdings[0]
    virtual.kill("b")
    virtual.wait_until(lambda: virtual.nodes_in_use == "acde")
    assert kept.layers in {h.layers for h in virtual.job.status.holdings if h.node == kept.node}
    assert virtual.job.totals.steps_run == virtual.job.totals.steps < 22
    virtual.start("scheduler")
    assert finish_exactly()["recoveries"] >= 1


def test_replicas_are_cut_to_suit_their_nodes(virtual, finish_exactly):
    virtual.slowness = {"a": 8, "d": 8}
    virtual.start_all("abcd").submit(**EXACT, workers=2, scheme="dgd")
    virtual.wait_until(lambda: virtual.nodes_in_use == "abcd")
    layers = {each.node: each.layers for each in virtual.job.status.holdings}
    assert all("blocks" in layers[fast] for fast in "bc")
    assert not any("blocks" in layers[slow] for slow in "ad")
    virtual.next_steps(2)
    job = virtual.job
    assert ", beside b, with partition 0" in ClusterStatus((), (job.status,)).layers_of("a")
    flows = job.recent.pace(job.status, job.spec, []).flows
    between = {frozenset((f.sender, f.peer)) for f in flows if f.tensors == "activations"}
    assert between == {frozenset("ab"), frozenset("cd")}
    finish_exactly()


def test_a_frozen_or_dead_stage_holds_nobody_up(virtual):
    virtual.start_all("abcdef").submit(**EXACT | {"steps": 1000}, workers=3, stragglers=1)

    def seconds_for(steps):
        started = virtual.loop.time()
        virtual.next_steps(steps)
        return virtual.loop.time() - started

    virtual.next_steps(2)
    usual_s = seconds_for(8)
    with virtual.frozen("c"):
        assert seconds_for(8) < 1.2 * usual_s
        assert {each.stragglers for each in virtual.metrics()[-6:]} == {("c", "d")}
        virtual.kill("c")
        virtual.wait_until(lambda: "as well" in virtual.notes)
        assert seconds_for(8) < 1.2 * usual_s
    assert virtual.job.totals.steps_run == virtual.job.totals.steps


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["pgc-fresh", "pgc-cr", "pgc-fr", "is-gc", "is-sgd"])
def test_cancelled_passes_leave_the_codec_in_step(virtual, monkeypatch, scheme):
    """One replica is slow, so that requests end while its tensors are on their way."""
    cancelled, accept = [], BaseStage.accept
    monkeypatch.setattr(
        BaseStage, "accept", lambda *each: (cancelled.append(type(each[1])), accept(*each))
    )
    options = {"lr": 1e-2, "batch_size": 8, "seq_len": 16, "microbatches": 2, "full": True}
    virtual.slowness = {"a": 3}
    virtual.start_all("abcd").submit(
        **options, workers=2, stages=2, scheme=scheme, activation_bits=4, steps=24
    )
    summary = virtual.finish()
    assert "Cancellation" in {each.__name__ for each in cancelled}
    assert summary["recoveries"] == 0
    assert summary["eval_loss"] < summary["eval_loss_before"] - 0.7
