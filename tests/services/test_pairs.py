"""Every pair of features, in some whole job that must end near plain single-process training."""

import json
import signal
from collections import namedtuple
from dataclasses import replace
from itertools import combinations, product

import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.data.batches import training_batch
from hecopipe.data.builder import DatasetBuilder
from hecopipe.model.config import parse_config
from hecopipe.rpc.certs import read_certs, write_certs
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from support.chat import write_chat_model
from support.cluster import finish, next_steps, start_hecopipe, wait_until
from support.models import load
from support.reference import batch_loss, train_reference
from support.traps import TrappedCluster

STEPS, ROWS, LR = 48, 6, 3e-3
LAYOUTS = {
    "pipeline": ["--microbatches=2"],
    "dgd": ["--workers=3", "--scheme=dgd"],
    "pgc": ["--workers=3"],
}
SHAPES = {
    "text": lambda q, a: {"text": f"{q} {a}"},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": "Add", "input": q, "output": a},
    "messages": lambda q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
    },
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
}


FEATURES = {
    "layout": LAYOUTS,
    "weights": ("lora", "full"),
    "codec": ("adaptive", "fp32", "bf16", "int8"),
    "carrier": ("auto", "grpc", "udp"),
    "shape": SHAPES,
    **{name: ("", name) for name in ("tls", "recovery", "new_plan", "resume")},
}
Case = namedtuple("Case", FEATURES)


def covering_cases():
    """Greedily, until each two values of different features have met."""
    pairs = {case: set(combinations(enumerate(case), 2)) for case in product(*FEATURES.values())}
    unmet = set().union(*pairs.values())
    while unmet:
        case = max(pairs, key=lambda each: len(pairs[each] & unmet))
        unmet -= pairs[case]
        yield Case(*case)


class ClosedCluster(TrappedCluster):
    def patch(self, name):
        return f"{super().patch(name)}; import os; os.environ['HECOPIPE_CERTS'] = '{self.certs}'"

    def start(self, name):
        service = super().start(name)
        self.addresses[name] = replace(self.addresses[name], certs=read_certs(self.certs))
        return service

    def train_arguments(self, *arguments):
        return [*super().train_arguments(*arguments), f"--certs={self.certs}"]


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    with (
        TrappedCluster(tmp_path_factory.mktemp("open")) as plain,
        ClosedCluster(tmp_path_factory.mktemp("closed")) as closed,
    ):
        closed.certs = closed.folder / "certs"
        write_certs(closed.certs)
        yield {"": plain.start_all("abc"), "tls": closed.start_all("abc")}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), num_hidden_layers=3)


def plain_training(model, data, spec):
    """Its held-out loss, and the rows that it is of."""
    config = parse_config((model / "config.json").read_text())
    builder = DatasetBuilder(model, config, "", spec, data.parent / "tokens")
    rows = builder.read(data, FileRef.of(data)).rows
    batches = [training_batch(rows, ROWS, 0, step) for step in range(1, STEPS + 1)]
    return batch_loss(train_reference(model, spec, batches)[1], list(rows)).item(), list(rows)


def nodes_in_use(cluster):
    job = cluster.job()
    return job.plan.nodes if job.plan else [holding.node for holding in job.holdings]


@pytest.mark.parametrize("case", list(covering_cases()), ids=lambda c: "-".join(filter(None, c)))
def test_features_go_together(clusters, model, tmp_path, case):
    cluster, data, out = clusters[case.tls], tmp_path / "sums.jsonl", tmp_path / "out"
    records = (SHAPES[case.shape](f"{a}+{b}?", f"It is {a + b}.") for a in range(6) for b in (1, 2))
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    spec = TrainSpec(full=case.weights == "full", lr=LR, seq_len=16 if case.shape == "text" else 48)
    options = [*LAYOUTS[case.layout], f"--codec={case.codec}", f"--carrier={case.carrier}"]
    options += [f"--steps={STEPS}", f"--batch-size={ROWS}", f"--lr={LR}", *["--full"] * spec.full]
    options += [f"--eval-data={data}", f"--seq-len={spec.seq_len}", "--checkpoint-seconds=0.3"]

    cluster.heal()
    with cluster.running(model, data, out, *options) as run:
        with cluster.slowed():
            next_steps(out, 1)
            if case.resume:
                run.send_signal(signal.SIGINT)
                assert "is kept" in run.communicate(timeout=60)[1]
                run = start_hecopipe("train", "--resume", f"--out={out}")
                next_steps(out, 1)
            if case.recovery:
                cluster.start("b")
                next_steps(out, 2)
            if case.new_plan:
                wait_until(lambda: "c" in nodes_in_use(cluster), "c to be in use")
                cluster.services["c"].send_signal(signal.SIGTERM)
                wait_until(lambda: "c" not in nodes_in_use(cluster), "a plan without c")
        finish(run)

    summary, (expected, rows) = read_summary(out), plain_training(model, data, spec)
    assert [line["step"] for line in read_metrics(out)] == list(range(1, STEPS + 1))
    # A stage that leaves saves first, while a worker just goes.
    losses = bool(case.recovery) + (bool(case.new_plan) and case.layout != "pipeline")
    assert summary["recoveries"] == losses
    bits = summary["bits_per_value"]["gradients"]
    low, high = {"fp32": (32, 34), "bf16": (16, 18), "int8": (8, 11), "adaptive": (1, 18)}[
        case.codec
    ]
    assert low <= bits <= high
    carriers = {link["carrier"] for link in summary["links"]}
    assert carriers == {"grpc" if case.carrier == "grpc" else "udp"}
    got, gain = batch_loss(load(out / "model"), rows).item(), summary["eval_loss_before"] - expected
    assert summary["eval_loss"] == pytest.approx(got, abs=0.01)
    # As a share of what there is to learn. Stale gradients come with a momentum of their own.
    allowed = 0.2 if case.layout == "pgc" else 1e-3 if case.codec == "fp32" else 0.05
    assert got == pytest.approx(expected, abs=allowed * gain)
