"""The benchmark's arithmetic, its resuming, and that its baselines really train."""

from contextlib import ExitStack

import pytest

from hecopipe.bench.cluster import steps_lasting
from hecopipe.bench.edge.runner import EdgeRunner
from hecopipe.bench.edge.tables import EdgeTables
from hecopipe.bench.matrix import Runner
from hecopipe.bench.ranks import PEER_CAN_RUN, Ranks
from hecopipe.bench.results import Run, Store
from hecopipe.bench.scale.simulated import SimulatedPipeline, pose
from hecopipe.bench.suite import choose_matrix, pin_scenario
from hecopipe.bench.tables import Tables
from hecopipe.bench.workloads import WORKLOADS, Materials
from hecopipe.client.plots import Timeline
from hecopipe.core.errors import InputError
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.scheduler.planner.search import best_plan
from hecopipe.scheduler.planner.timing import step_seconds
from support.cluster import assert_refused, hecopipe

FAST_THEN_SLOW = Rate([(10, 16), (10, 4)])


def steady(step_s, steps=50):
    seconds, ones = [step_s * (n + 1) for n in range(steps)], [1.0] * steps
    return Run(Timeline(seconds, [2048] * steps, ones, ones, ones, ones), ones)


def test_speed_is_taken_over_whole_loops_of_the_trace():
    loop = [*range(1, 11), 15, 20]  # ten steps in the good half, and two in the bad
    seconds = [0, *loop, *(20 + each for each in loop), *range(41, 50)]
    run = Run(Timeline(seconds, [100] * len(seconds)))
    assert run.tokens_per_s(FAST_THEN_SLOW) == pytest.approx(12 * 100 / 20)


def test_steps_that_end_after_a_timed_run_is_stopped_do_not_count():
    metrics = [{"seconds": end} for end in (8, 18, 28, 38, 48, 50, 51)]
    assert steps_lasting(metrics, 40) == metrics[:5]
    assert steps_lasting(metrics, 5) == metrics[:4]
    assert steps_lasting(metrics[:4], 40) == []


def test_the_limit_is_the_lower_of_processor_and_channel_at_each_moment():
    limit = steady(1.0).limit(FAST_THEN_SLOW, 3000, lambda activations, gradients: 4000)
    assert limit == pytest.approx((3000 + 1000) / 2, rel=0.01)


def test_steps_to_a_loss_are_interpolated():
    run = Run(Timeline((), ()), curve=[(0, 5.0), (10, 3.0), (20, 2.0)])
    assert (run.steps_to_reach(2.5), run.steps_to_reach(1.0)) == (15, None)


def test_stored_runs_are_not_run_again_and_make_the_tables(tmp_path):
    matrix = choose_matrix("mini", ["stable"], ["hecopipe", "peer-bbr"], None, quick=True)
    store, begun = Store(tmp_path), []
    store.put(steady(1.0), "stable", 0, "hecopipe")
    store.put(steady(8.0), "stable", 0, "peer-bbr")
    Runner(matrix, Materials(tmp_path), store, ExitStack(), begun.append).run_all()
    assert not begun
    tables = Tables(matrix, store)
    assert "| HeCoPipe | 2,048 |" in tables.markdown()
    assert "| torch pipelining, BBR | 8.0 |" in tables.markdown()
    tables.write_plots(tmp_path)
    assert "torch pipelining, BBR" in (tmp_path / "stable.svg").read_text()


def test_the_edge_tables_compare_with_one_device_and_count_only_a_loss_that_was_reached(tmp_path):
    matrix, store = (
        choose_matrix("edge", ["mobility-loss"], ["hecopipe"], 1, quick=False),
        Store(tmp_path),
    )
    store.put(Run(Timeline([20, 36, 52], [512] * 3)), "one-device")
    store.put(Run(Timeline([*range(5, 101, 5)], *[[512] * 20] * 5)), "mobility-loss", 0, "hecopipe")
    for key, loss in {("lossless",): 3.8, ("trained", 100): 3.81, ("trained", 115): 3.79}.items():
        store.put(Run(Timeline((), ()), held_out_loss=loss), *key)
    EdgeRunner(matrix, Materials(tmp_path), store, ExitStack(), pytest.fail).run_all()
    tables = EdgeTables(matrix, store).markdown()
    assert "| HeCoPipe, times one device | 3.20 |" in tables
    assert "| 100 | 3.8100 | +0.0100 | 500 | not reached |" in tables
    assert "| 115 | 3.7900 | -0.0100 | 575 | 2.78 |" in tables


def test_ablations_are_compared_over_the_same_loops_and_queues_over_all_links(tmp_path):
    matrix = choose_matrix(
        "mini", ["stable"], ["hecopipe", "no-harq", "ftpipehd-bbr"], 1, quick=False
    )
    store, ones = Store(tmp_path), [1000.0] * 141
    speeding_up = [*range(1, 42), *(41 + n / 2 for n in range(1, 101))]
    store.put(Run(Timeline(speeding_up, [2048] * 141, *[ones] * 4)), "stable", 0, "hecopipe")
    store.put(steady(2.0), "stable", 0, "no-harq")
    store.put(Run(Timeline(speeding_up, ones, ones)), "stable", 0, "ftpipehd-bbr")
    tables = {part.split("\n")[0]: part for part in Tables(matrix, store).markdown().split("### ")}
    assert "| HeCoPipe | 2,048 |" in tables["Ablations: tokens/s, all over the same first loops"]
    assert "| HeCoPipe | 8 |\n| FTPipeHD-style, BBR | 6 |" in tables["Mean queue on all links, kB"]


def test_runs_on_a_trace_are_not_resumed_on_another_of_its_name(tmp_path):
    pin_scenario(tmp_path / "cafe.scenario", SCENARIOS["mobility"])
    pin_scenario(tmp_path / "cafe.scenario", SCENARIOS["mobility"])
    with pytest.raises(InputError, match="cafe were on another network"):
        pin_scenario(tmp_path / "cafe.scenario", SCENARIOS["stable"])


def test_a_simulated_step_on_real_links_takes_about_what_the_planner_expects():
    problem = pose(8, SCENARIOS["loss"])
    pipeline = SimulatedPipeline(problem, plan := best_plan(problem), SCENARIOS["loss"])
    pipeline.step()
    assert pipeline.world.now == pytest.approx(step_seconds(problem, plan), rel=0.2)


def test_bad_options_are_refused(text_file):
    assert_refused(hecopipe("bench", f"--data={text_file}", "--system=mpi"), "'mpi'", "peer-bbr")
    with pytest.raises(InputError, match="mini, gpt2"):
        choose_matrix("llama", (), (), None, quick=False)


def started(ranks):
    ranks.start()
    return ranks


def test_the_baselines_train(tmp_path, text_file):
    (tmp_path / "long.txt").write_text(text_file.read_text() * 200)
    materials = Materials(tmp_path)
    materials.prepare(WORKLOADS["mini"], tmp_path / "long.txt")
    orders = {"workload": "mini", "materials": tmp_path, "split": [1, 1, 1, 1]}
    with ExitStack() as stack:
        ranks = started(Ranks(stack, "ftpipehd", None, eval_every=12, **orders))
        evaluated = ranks.wait_for("evaluated", 12)[0]
        sizes = [event["queued"] for event in ranks.events("queued")]
    assert evaluated["loss"] < materials.held_out_loss(materials.model) - 1

    assert 0 < max(sizes) - 16 * 128 * 256 * 4 < 100, "a message is a whole batch in fp32"
    with ExitStack() as stack:
        if PEER_CAN_RUN:
            assert started(Ranks(stack, "peer", None, **orders)).wait_for("step", 2)
        else:
            with pytest.raises(InputError, match=r"torch 2\.8"):
                Ranks(stack, "peer", None, **orders)
