"""Where a model goes: `plan`, `doctor`, budgets, and sending each node its own layers."""

import json
import shutil

import pytest

from hecopipe.bench.runs import read_summary
from hecopipe.rpc.certs import write_certs
from support.cluster import Cluster, assert_refused, free_port, hecopipe, wait_until
from support.models import assert_same_weights, load, write_model
from support.outcomes import LOSSLESS

DEAF_TO_UDP = "from hecopipe.link.endpoint import *\nEndpoint._on_datagrams = lambda *_: None"
# On a busy machine one of several like nodes may be timed as weak, and left out.
TIMED_ALIKE = "from hecopipe.model import cost\ncost._seconds = lambda *_: 0.001"


@pytest.fixture
def own(tmp_path):
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.start_scheduler()
        yield cluster


def plan(cluster, model, *options):
    return hecopipe("plan", f"--scheduler={cluster.scheduler}", f"--model={model}", *options)


def test_plan_compares_the_ways_and_a_job_takes_the_best(own, tiny_gpt2, text_file, tmp_path):
    for name in "abcd":
        own.start_node(name, patch=TIMED_ALIKE)
    own.wait_for_nodes(4)
    ways = json.loads(plan(own, tiny_gpt2, "--seq-len=16", "--json").stdout)["ways"]
    assert [(way["kind"], len(way["places"])) for way in ways] == [
        ("one device", 1),
        ("pipeline", 4),
        ("workers", 4),
        ("replicas", 4),
    ]
    verdict = plan(own, tiny_gpt2, "--seq-len=16").stdout.splitlines()[-1]
    assert "One device would be" in verdict
    assert "neither --stages nor --workers" in verdict
    assert_refused(plan(own, tiny_gpt2, "--workers=5"), "5 are needed")

    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path / 'out'}"
    result = hecopipe("train", f"--scheduler={own.scheduler}", *files, "--seq-len=16", "--steps=2")
    assert "Taking one device" in result.stderr
    assert len(read_summary(tmp_path / "out")["stages"]) == 1


def test_a_job_keeps_to_the_workers_that_it_chose(
    own, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    for name in "ab":
        own.start_node(name, "--role=worker")
    out, options = tmp_path / "out", (*LOSSLESS, "--steps=120")
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={out}"
    hecopipe("train", f"--scheduler={own.scheduler}", *files, "--seq-len=16", *options, "--detach")
    wait_until(lambda: own.job().step, "a step")
    assert hecopipe("stop", f"--scheduler={own.scheduler}").returncode == 0
    own.start_scheduler()
    assert_refused(hecopipe("train", "--resume", f"--out={out}", "--stages=2"), "was on workers")
    assert hecopipe("train", "--resume", f"--out={out}").returncode == 0
    assert len(read_summary(out)["workers"]) == 2
    assert_same_weights(load(out / "model"), load(undisturbed_run(*options) / "model"))


def test_each_node_gets_its_own_layers_once_and_a_different_copy_is_not_used(
    own, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    other = shutil.copytree(tiny_gpt2, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 0x40
    (other / "model.safetensors").write_bytes(weights)
    for name, options in (
        ("a", []),
        ("b", [f"--model-dir={other}"]),
        ("c", [f"--model-dir={tiny_gpt2}"]),
    ):
        own.start_node(name, *options)
    options = *LOSSLESS, "--steps=3", "--split=1,1,2"
    first, second = (own.train(tiny_gpt2, text_file, tmp_path / out, *options) for out in "12")
    assert "node b has a different" in first.stderr
    assert first.stderr.count("sending the model") == 2
    assert "sending the model" not in second.stderr
    got = {
        name: sum(f.stat().st_size for f in (own.folder / name).glob("files/*")) for name in "abc"
    }
    assert len(weights) / 2 > got["a"] > got["b"] > got["c"] == 0
    assert got["b"] < len(weights) / 4
    assert_same_weights(load(tmp_path / "2/model"), load(undisturbed_run(*options) / "model"))


def test_a_budget_is_kept(own, text_file, tmp_path):
    model = write_model(tmp_path / "deep", "llama", num_hidden_layers=12)
    options = "--stages=2", "--seq-len=64", "--microbatches=1"

    def start(*budgets):
        for name, budget in zip("ab", budgets, strict=True):
            own.start_node(name, f"--memory={budget}")
        wait_until(
            lambda: [n.info.budget_bytes for n in own.status().nodes] == list(budgets), "both"
        )

    start(6_000_000, 9_000_000)
    pipeline = json.loads(plan(own, model, *options, "--json").stdout)["ways"][1]
    assert len(pipeline["places"]) == 2
    assert all(
        0 < place["need_bytes"] <= place["room_bytes"] <= 9e6 for place in pipeline["places"]
    )
    assert own.train(model, text_file, tmp_path / "tight", *options, "--steps=1").returncode == 0
    assert read_summary(tmp_path / "tight")["recompute"]
    needs = {place["node"]: place["need_bytes"] for place in pipeline["places"]}
    held = {
        each["node"]: each["weight_bytes"] for each in read_summary(tmp_path / "tight")["stages"]
    }
    assert held.keys() == needs.keys() and all(0 < held[name] < needs[name] for name in held)

    start(100_000, 200_000)
    for more in ((), ("--split=6,6",)):
        result = own.train(model, text_file, tmp_path / "out", *options, *more)
        assert_refused(result, "does not fit", "would need", "its --memory is", status=1)
        assert "loading the stages" not in result.stderr
    assert_refused(
        own.train(model, text_file, tmp_path / "out", "--workers=2"), "does not fit", status=1
    )
    result = plan(own, model, *options)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "would need" in result.stdout + result.stderr
    assert_refused(hecopipe("node", "--memory=4"), "not a size")


def test_doctor_finds_a_sound_cluster_sound(cluster):
    result = hecopipe("doctor", f"--scheduler={cluster.scheduler}")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("gRPC and UDP") == 5 * 4


def test_the_direction_that_fails_is_named(own, tiny_gpt2, text_file, tmp_path):
    """The scheduler reaches both, and a reaches b. Only b does not reach a."""
    own.start_node(
        "a",
        patch=DEAF_TO_UDP,
    )
    own.start_node("b", f"--route=a=127.0.0.1:{free_port()}")
    own.wait_for_nodes(2)
    findings = json.loads(
        (result := hecopipe("doctor", f"--scheduler={own.scheduler}", "--json")).stdout
    )
    found = [
        (each["verdict"], each["text"].split(" at ")[0])
        for each in findings
        if each["verdict"] != "ok"
    ]
    assert sorted(found) == [
        ("problem", "b cannot reach a"),
        ("warning", "(scheduler) cannot reach a"),
    ]
    assert result.returncode == 1
    with own.running(tiny_gpt2, text_file, tmp_path / "out") as run:
        assert "b cannot reach a" in next(line for line in run.stderr if "cannot reach" in line)

    own.start_node("c", f"--advertise={own.addresses['a']}")
    wait_until(lambda: len(own.status().nodes) == 3, "node c")
    assert "(node a answers there)" in hecopipe("doctor", f"--scheduler={own.scheduler}").stdout


def test_doctor_checks_certificates(cluster, tmp_path):
    for name in "ab":
        write_certs(tmp_path / name)
    assert "certificates in" in hecopipe("doctor", f"--certs={tmp_path / 'a'}").stdout
    shutil.copy(tmp_path / "b/ca.crt", tmp_path / "a")
    result = hecopipe("doctor", f"--certs={tmp_path / 'a'}", f"--scheduler={cluster.scheduler}")
    assert result.returncode == 1
    assert "did not sign" in result.stdout
    assert "the same --certs" in result.stdout


def test_frozen_weights_are_narrowed_to_fit_as_plan_foretells(own, text_file, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    model = write_model(tmp_path / "wide", "llama", **sizes)
    options = "--seq-len=16", "--batch-size=1", "--lora-rank=1", "--codec=fp32"
    fits = json.loads(hecopipe("plan", f"--model={model}", "--fit=27MB", "--json", *options).stdout)
    assert [(fit["devices"], fit["frozen"]) for fit in fits[:3]] == [
        (1, "int4"),
        (2, "int8"),
        (4, "fp32"),
    ]

    own.start_node("a", "--memory=27MB")
    assert_refused(
        own.train(model, text_file, tmp_path / "1", *options, "--frozen=bf16"),
        "does not fit",
        status=1,
    )
    (held_out := tmp_path / "held-out.txt").write_text("1 and 2 make 3.")
    result = own.train(
        model,
        text_file,
        tmp_path / "2",
        *options,
        "--steps=1",
        f"--eval-data={held_out}",
        "--samples=0",
        "--replica-seconds=0",  # or the node would also keep the scheduler's copy of the model
    )
    assert "do not fit in fp32, so are kept in int4" in result.stderr
    assert read_summary(tmp_path / "2")["spec"]["frozen"] == "int4"
    assert sum(each.stat().st_size for each in (own.folder / "a").glob("files/*")) < 9e6
