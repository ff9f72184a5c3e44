"""Any service, killed at each point of a step and of a checkpoint."""

import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import finish, next_steps, wait_until
from support.outcomes import LOSSLESS, OFTEN, ON_WORKERS, assert_same_run

STAGES = [
    ("a", "forward"),
    ("d", "backward"),
    ("b", "optimizer"),
    ("a", "stepped"),
    ("c", "writing"),
    ("d", "written"),
    ("b", "sending a copy"),
]
SCHEDULER = [("scheduler", point) for point in ("recording", "manifest", "pruning")]
MASTER = [("scheduler", point) for point in ("optimizer", "stepped", "writing", "written")]


def suffer(cluster, out, deaths):
    with cluster.slowed():
        for name, point in deaths:
            next_steps(out, 2)
            cluster.spring(name, point)
            cluster.start(name)


def test_a_pipeline(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *LOSSLESS, "--steps=160", "--eval-every=50"
    options += ("--split=1,1,1,1",)  # a stage with only the head has no part to write
    deaths = [*STAGES, *SCHEDULER, ("scheduler", "receiving a copy")]
    last = [("c", "exporting"), ("scheduler", "results")]
    traps = [trapped.arm(*death) for death in last]
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options, *OFTEN) as run:
        suffer(trapped, tmp_path, deaths)
        for (name, _), trap in zip(last, traps, strict=True):
            wait_until(lambda trap=trap: not trap.exists(), trap.name)
            trapped.start(name)
        finish(run)
    assert_same_run(tmp_path, undisturbed_run(*options))
    summary = read_summary(tmp_path)
    assert summary["recoveries"] == len(deaths + last)
    assert 0 < summary["steps_redone"] < 10 * len(deaths)
    assert [each["step"] for each in summary["evaluations"]] == [0, 50, 100, 150, 160]
    wait_until(lambda: not list(trapped.folder.glob("*/checkpoints/*")), "checkpoints to go")


@pytest.mark.parametrize(
    ("scheme", "deaths"),
    [("dgd", [*MASTER, *SCHEDULER]), ("gc-fr", MASTER[:1]), ("gc-cr", SCHEDULER[1:2])],
)
def test_an_exact_scheme(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path, scheme, deaths):
    options = *ON_WORKERS, "--workers=4"
    with trapped.running(
        tiny_gpt2, text_file, tmp_path, *options, *OFTEN, f"--scheme={scheme}"
    ) as run:
        suffer(trapped, tmp_path, [("a", "gradient"), *deaths])
        finish(run)
    assert_same_run(tmp_path, undisturbed_run(*options, "--scheme=dgd"))
    assert read_summary(tmp_path)["steps_redone"] < 10 * len(deaths)


@pytest.mark.parametrize("scheme", ["pgc-fresh", "pgc-cr", "is-sgd"])
def test_a_scheme_that_depends_on_the_order_of_arrival(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path, scheme
):
    options = "--steps=80", "--workers=4", "--full", "--lr=1e-3", f"--scheme={scheme}"
    options += ("--codec=fp32",)  # or a slowed scheduler would also change the bits
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options, *OFTEN) as run:
        suffer(trapped, tmp_path, [("b", "gradient"), ("scheduler", "stepped")])
        finish(run)
    ours, theirs = read_summary(tmp_path), read_summary(undisturbed_run(*options))
    assert theirs["eval_loss"] < theirs["eval_loss_before"] - 1
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=0.05)
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 81))


def test_a_stuck_worker_is_replaced(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *ON_WORKERS, "--workers=4", "--scheme=dgd"
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options) as run:
        with trapped.slowed():
            next_steps(tmp_path, 3)
            trapped.spring("b", "gradient", "hang")
        errors = finish(run)
    trapped.start("b")
    assert "node b has been stuck" in errors
    assert_same_run(tmp_path, undisturbed_run(*options))
