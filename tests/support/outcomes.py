import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from support.models import assert_same_weights, load

LOSSLESS = "--codec=fp32", "--lr=1e-4", "--batch-size=8", "--microbatches=2", "--carrier=grpc"
# A pass of a tiny model takes as long for one row as for two, so workers make one a step.
ON_WORKERS = *LOSSLESS, "--microbatches=1", "--steps=100"
OFTEN = "--checkpoint-seconds=0.01", "--replica-seconds=0.01"


def assert_same_run(out, undisturbed):
    """The weights, each step's line once, and the totals."""
    assert_same_weights(load(out / "model"), load(undisturbed / "model"), tolerance=1e-6)
    ours, theirs = read_metrics(out), read_metrics(undisturbed)
    for name in ("step", "tokens", "loss"):
        assert [line[name] for line in ours] == pytest.approx([x[name] for x in theirs], abs=1e-5)
    assert sorted(seconds := [line["seconds"] for line in ours]) == seconds
    for name in ("steps", "tokens", "eval_loss_before", "eval_loss"):
        assert read_summary(out)[name] == pytest.approx(read_summary(undisturbed)[name], abs=1e-5)
