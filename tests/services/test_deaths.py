"""Real services that are killed or stuck. tests/engine tries every point, on a virtual clock."""

from hecopipe.bench.runs import read_summary
from support.cluster import finish, next_steps, wait_until
from support.outcomes import LOSSLESS, OFTEN, ON_WORKERS, assert_same_run


def suffer(cluster, out, deaths):
    with cluster.slowed():
        for name, point in deaths:
            next_steps(out, 2)
            cluster.spring(name, point)
            cluster.start(name)


def test_a_pipeline(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *LOSSLESS, "--steps=120"
    deaths = [("d", "backward"), ("c", "writing"), ("scheduler", "manifest")]
    # A stage with only the head has no part to write.
    with trapped.running(
        tiny_gpt2, text_file, tmp_path, *options, *OFTEN, "--split=1,1,1,1"
    ) as run:
        suffer(trapped, tmp_path, deaths)
        finish(run)
    assert_same_run(tmp_path, undisturbed_run(*options))
    summary = read_summary(tmp_path)
    assert summary["recoveries"] == len(deaths)
    assert 0 < summary["steps_redone"] < 10 * len(deaths)
    wait_until(lambda: not list(trapped.folder.glob("*/checkpoints/*")), "checkpoints to go")


def test_workers(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *ON_WORKERS, "--workers=4", "--scheme=dgd"
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options, *OFTEN) as run:
        suffer(trapped, tmp_path, [("a", "gradient"), ("scheduler", "writing")])
        finish(run)
    assert_same_run(tmp_path, undisturbed_run(*options))
    assert read_summary(tmp_path)["steps_redone"] < 10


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
