"""Workers that take local steps."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from hecopipe.scheduler.training.local.ledger import ShareLedger
from hecopipe.schema.plan import PathSpeed
from hecopipe.schema.status import JobState
from hecopipe.training.updates import averaging
from hecopipe.training.updates.optimizer import Optimizer
from support.virtual.jobs import LOSSLESS, OFTEN

LOCAL = LOSSLESS | {"local_steps": "auto", "workers": 2}


@pytest.fixture
def merged(monkeypatch):
    """How often each share of the data has been merged."""
    counts, on_merged = Counter(), ShareLedger.on_merged
    monkeypatch.setattr(
        ShareLedger, "on_merged", lambda self, each: (counts.update(each), on_merged(self, each))
    )
    return counts


async def slow_path(*_):
    return PathSpeed(rate_mbit=0.01, rtt_s=4.0)


def steps_of(summary):
    return {each["node"]: each["gradients"] for each in summary["workers"]}


@pytest.mark.parametrize("options", [{}, {"stages": 3}, {"split": (3, 0), "full": True}])
def test_one_worker_gives_the_weights_of_one_process(virtual, finish_exactly, options):
    virtual.start_all("abc").submit(**LOCAL | {"workers": 1}, **options, steps=12, eval_every=5)
    finish_exactly()


@pytest.mark.parametrize(("codec", "error"), [("fp32", 1e-4), ("adaptive", 0.2)])
def test_the_result_is_the_mean_of_what_each_workers_steps_did(virtual, monkeypatch, codec, error):
    moved, step = {}, Optimizer.step

    def watched(self, *arguments):
        before = {name: each.detach().clone() for name, each in self.parameters.items()}
        step(self, *arguments)
        for name, each in self.parameters.items():
            moved[name] = moved.get(name, 0) + each.detach() - before[name]

    monkeypatch.setattr(Optimizer, "step", watched)
    monkeypatch.setattr(averaging, "_limit_overshoot", lambda *_: None)
    virtual.start_all("abcd").submit(**LOCAL | {"codec": codec}, stages=2, steps=16)
    virtual.finish()
    adapter = load_file(virtual.job.results_folder / "adapter/adapter_model.safetensors")
    # The second factor starts at zero.
    got = torch.cat([adapter[name].flatten() for name in sorted(adapter) if "lora_B" in name])
    expected = torch.cat([moved[name].flatten() for name in sorted(moved) if "lora_B" in name]) / 2
    assert (got - expected).norm() < error * expected.norm()


def test_a_faster_worker_does_more_and_a_given_count_is_kept(virtual, merged):
    virtual.slowness = {"b": 3}
    virtual.start_all("ab").submit(**LOCAL | {"local_steps": 5}, steps=30)
    summary = virtual.finish()
    assert steps_of(summary)["a"] > 2 * steps_of(summary)["b"]
    assert merged == Counter(range(60))
    assert min(each.staleness for each in virtual.metrics()[:15] if each.staleness) >= 5


def test_a_share_with_no_rows_does_no_harm(virtual, merged):
    """An epoch of the 78 rows ends with a batch of one."""
    options = {"batch_size": 77, "split": (3, 0), "full": True, "steps": 3}
    virtual.start_all("abcd").submit(**LOCAL | options)
    assert (virtual.finish()["recoveries"], merged) == (0, Counter(range(6)))


def test_a_worker_whose_stages_cannot_reach_each_other_is_not_waited_for(virtual, merged):
    virtual.start_all("abcd").submit(**LOCAL, stages=2, steps=12)
    virtual.next_steps(2)
    with virtual.cut("cd"):
        summary = virtual.finish()
    assert "a link between c and d has no answer" in virtual.notes
    assert summary["seconds"] < 200 and merged == Counter(range(24))


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "apart"), [(1, "a b"), (1, "b"), (2, "cd")])
def test_workers_train_on_through_an_outage_of_two_minutes(virtual, merged, stages, apart):
    nodes = "abcd"[: 2 * stages]
    virtual.slowness = dict.fromkeys(nodes, 20)
    virtual.start_all(nodes).submit(**LOCAL, stages=stages, steps=60)
    virtual.next_steps(6)
    step_s, others = virtual.job.cadence.step_s, ["scheduler", *nodes]
    cuts = [(a, b) for side in apart.split() for a in side for b in others if b not in set(side)]
    with virtual.cut(*cuts):
        virtual.wait(120)
    summary = virtual.finish()
    assert (summary["recoveries"], merged) == (0, Counter(range(120)))
    assert summary["seconds"] < 60 * step_s + 40
    assert summary["staleness_max"] > 100 / step_s


@pytest.mark.slow
def test_a_worker_that_stays_cut_off_stops_at_the_bound_and_its_rows_go_to_others(virtual, merged):
    virtual.start_all("ab").submit(**LOCAL, steps=80)
    virtual.next_steps(4)
    with virtual.cut(("b", "scheduler")):
        summary = virtual.finish()
    assert "its rows go to the others" in virtual.notes
    assert merged == Counter(range(160))
    assert steps_of(summary)["a"] > 140


@pytest.mark.slow
def test_each_row_counts_once_whoever_dies_or_stops(virtual, monkeypatch):
    """In place of training, each step adds the same to every weight."""

    def add_one(self, *_):
        for each in self.parameters.values():
            each.data += 1e-3
        self.discard_gradients()

    monkeypatch.setattr(Optimizer, "step", add_one)
    monkeypatch.setattr(averaging, "_limit_overshoot", lambda *_: None)
    options = LOCAL | OFTEN | {"stages": 2, "steps": 40}
    virtual.start_all("abcd").submit(**options)
    for name in ("b", "scheduler", "c"):
        virtual.next_steps(6)
        virtual.start(name)
    virtual.next_steps(4)
    virtual.stop()
    assert virtual.wait_for_end().state is JobState.STOPPED
    virtual.resume(**options)
    virtual.finish()
    adapter = load_file(virtual.job.results_folder / "adapter/adapter_model.safetensors")
    for tensor in (each for name, each in adapter.items() if "lora_B" in name):
        assert torch.allclose(tensor, torch.tensor(40e-3), atol=1e-5)
    assert [each.step for each in virtual.metrics()] == list(range(1, 41))


@pytest.mark.parametrize(("moved", "along"), [(1.0, 4.0), (3.0, 4.0), (3.5, 2.0), (9.0, 0.0)])
def test_a_late_change_takes_the_weights_no_further_than_its_worker_got(moved, along):
    change = torch.tensor([4.0, 5.0])
    averaging._limit_overshoot(change, torch.tensor([moved, 0.0]), workers=4)
    assert change.tolist() == pytest.approx([along, 5.0], abs=1e-6)


@pytest.mark.parametrize(("last", "wanted"), [(2.0, 1.0), (0.5, 0.25), (-1.0, 0.0)])
def test_a_late_change_is_kept_as_far_as_the_others_still_go_its_way(last, wanted):
    server = averaging.AveragingServer.__new__(averaging.AveragingServer)
    server._last_merge = torch.tensor([last, 0.0]), 2
    change, moved = torch.tensor([4.0, 5.0]), torch.tensor([9.0, 0.0])
    averaging._limit_overshoot(change, moved, 4, server._still_wanted(change, 4, moved))
    assert change.tolist() == pytest.approx([4 * wanted, 5.0], abs=1e-6)


def test_workers_that_start_again_make_up_for_their_warm_up(virtual, monkeypatch):
    """In place of training, each step adds its learning rate to every weight."""

    def add_rate(self, lr, _):
        for each in self.parameters.values():
            each.data += lr
        self.discard_gradients()

    def moved():
        virtual.finish()
        adapter = load_file(virtual.job.results_folder / "adapter/adapter_model.safetensors")
        return next(each for name, each in adapter.items() if "lora_B" in name).mean().item()

    monkeypatch.setattr(Optimizer, "step", add_rate)
    monkeypatch.setattr(averaging, "_limit_overshoot", lambda *_: None)
    virtual.start_all("ab").submit(**LOCAL, **OFTEN, steps=50)
    undisturbed, virtual.job_id = moved(), "4567abcd"
    virtual.submit(**LOCAL, **OFTEN, steps=50)
    virtual.next_steps(14)
    virtual.start("scheduler")
    # The warm-up alone costs a tenth. The rate decays before quite all of that is made up for.
    assert moved() == pytest.approx(undisturbed, rel=0.02)
    assert int(virtual.notes.split("the checkpoint of step ")[1][:2]) > 9
