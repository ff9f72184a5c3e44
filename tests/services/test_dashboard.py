"""The dashboard, in a browser."""

import re
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from hecopipe import client
from hecopipe.bench.runs import read_summary
from support.browser import open_page
from support.cluster import Cluster, assert_refused, free_port, hecopipe, start_hecopipe
from support.daemons import needs
from support.models import LIVELY, greedy, write_model

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
LEFT_EDGES = """() => [...document.querySelector("#links tr").querySelectorAll("bdi")]
    .map((name) => name.getBoundingClientRect().left)"""


@contextmanager
def dashboard(scheduler, *options):
    run = start_hecopipe("dashboard", f"--scheduler={scheduler}", "--listen=127.0.0.1:0", *options)
    try:
        yield run.stdout.readline().split()[-1]
    finally:
        run.terminate()
        assert run.communicate()[1] == ""
        assert run.returncode == 0


def answer(url, method="GET", **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, None, headers, method=method)) as r:
            return r.status
    except urllib.error.HTTPError as error:
        error.close()
        return error.code


def shows(page, selector, pattern):
    page.locator(selector).filter(has_text=re.compile(pattern)).first.wait_for()


def fits(page):
    return page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


@needs("chromium")
def test_a_live_run_on_a_fading_link(text_file, tmp_path):
    model = write_model(tmp_path / MARKUP, "gpt2", hidden_size=64)
    files = f"--model={model}", f"--data={text_file}", f"--out={tmp_path / 'out'}"
    options = "--stages=2", "--steps=100000", "--seq-len=32", "--scenario=mobility-loss"
    run = start_hecopipe("train", *files, *options, "--dashboard")
    try:
        url = next(line for line in run.stderr if "dashboard at" in line).split()[-1]
        assert answer(url.rsplit("/", 2)[0] + "/state.json") == 404
        with open_page(url) as page:
            shows(page, "#cause", r"^(Compute|The links).*computed \d+% of the time")
            shows(page, "#links tr", r"Mbit/s.*kB\d+\.\d-bit activations(?!0\.0%).* msudp")
            shows(page, "#links tr", r"\d-bit gradients")
            shows(page, "#events li", r"^\d\d:\d\d:\d\dheld-out loss before training")
            shows(page, "#figures div", r"^Time left[\d.,]+ (s|min|h)$")
            shows(page, "#figures div", r"^Held-out loss\d\.\d{3}$")
            first, last = page.locator(".node .layers").all_inner_texts()
            assert first.startswith("embedding")
            assert last.endswith("head")
            curve = page.get_attribute("#loss polyline", "points")
            page.locator(f"#loss polyline:not([points='{curve}'])").wait_for()

            assert page.inner_text("#model").endswith(MARKUP)
            assert page.locator("img, header b").count() == 0
            assert fits(page)
            page.set_viewport_size({"width": 360, "height": 700})
            page.locator("#loss svg[width^='2']").wait_for()
            assert fits(page)
            assert not page.problems

            run.send_signal(signal.SIGINT)
            shows(page, "#trouble", "has stopped")
            assert page.locator(".node").count() == 2
    finally:
        run.kill()
        run.communicate()


@needs("chromium")
def test_stragglers_a_silent_stage_and_the_end_of_a_job(trapped, tiny_gpt2, text_file, tmp_path):
    job = tiny_gpt2, text_file
    with dashboard(trapped.scheduler) as url, open_page(url) as page:
        shows(page, "#adding", "To add a node")
        with trapped.running(*job, tmp_path / "coded", "--workers=4", "--steps=100000"):
            shows(page, "#links tr", r"\(scheduler\) → c.*-bit weights")
            with trapped.frozen("c"):
                shows(page, ".node", r"^csilent.*partition.*not waited for in")
        shows(page, "#cause-title", "was stopped")
        assert page.locator("#loss polyline").count() == 1

        with trapped.running(*job, tmp_path / "pipeline", "--steps=100000"):
            shows(page, "#links tr", "-bit activations")
            with trapped.frozen("b"):
                shows(page, "#cause", "Node b has been silent for")
                shows(page, "#events li", r"^\d\d:\d\d:\d\dnode b ")
        assert not page.problems


@needs("chromium")
def test_how_jobs_went_and_what_a_run_answers(trapped, text_file, tmp_path):
    base, out = write_model(tmp_path / "base", "llama", **LIVELY), tmp_path / "tuned"
    assert trapped.train(base, text_file, tmp_path / "refused", "--stages=9").returncode == 2
    options = "--steps=4", "--eval-every=2", "--lr=0.03", "--stages=2", "--codec=fp32"
    assert trapped.train(base, text_file, out, *options).returncode == 0
    summary, tokenizer = read_summary(out), AutoTokenizer.from_pretrained(base)
    with dashboard(trapped.scheduler, f"--model={out}") as url, open_page(url) as page:
        page.locator("#jobs tr").first.get_by_role("link").click()
        shows(page, "#cause-title", "is done")
        shows(page, "#adding code", f"^hecopipe node --scheduler {trapped.scheduler}$")
        assert "`" not in page.inner_text("body")
        shows(page, "#jobs tr", r"^basesums\.txtfailed")
        page.locator("#jobs tr", has_text="failed").first.get_by_role("link").click()
        shows(page, "#cause", "9 stages")
        page.locator("#jobs tr", has_text="4 / 4").first.get_by_role("link").click()
        shows(page, "#state.good", "^done$")
        shows(page, "#figures div", f"oss.* → {summary['eval_loss']:.2f}")
        shows(page, "#figures div", f"Exportedstep {summary['best_step']}")
        assert page.locator("#loss circle").count() == 3
        assert page.locator("#events li").count() == page.locator("#events time").count() > 3

        page.fill("#prompt", MARKUP)
        page.click("#ask")
        page.locator("#ask:enabled").wait_for()
        answers = [page.text_content(f"#{side}").removesuffix(" …") for side in ("base", "tuned")]
        for shown, folder in zip(answers, (base, out / "model"), strict=True):
            tokens = greedy(folder, tokenizer.encode(MARKUP), 64 - len(MARKUP))
            assert shown == tokenizer.decode(tokens, skip_special_tokens=True)
        assert answers[0] != answers[1]
        assert not page.problems

        own = {"X-Hecopipe-Chat": "1", "Origin": url[:-1]}
        assert answer(url + "chat", "POST", **own | {"Origin": "http://example.org"}) == 403
        assert answer(url + "chat", "POST", Origin=url[:-1]) == 403
        assert answer(url + "chat", "POST", **own | {"Content-Length": "99999"}) == 413


@needs("chromium")
def test_a_queue_a_node_that_leaves_and_a_scheduler_that_is_down(tiny_gpt2, text_file, tmp_path):
    names, later = ("אלף", "בית", "גימל"), tmp_path / "later.txt"
    later.write_text(text_file.read_text())
    with Cluster(tmp_path) as cluster:
        cluster.start_scheduler()
        for name in names:
            cluster.start_node(name)
        with (
            client.connect(cluster.scheduler) as api,
            dashboard(cluster.scheduler) as url,
            open_page(url) as page,
        ):
            api.submit(tiny_gpt2, text_file, steps=100_000, seq_len=16, stages=2, keep_last=True)
            api.submit(tiny_gpt2, later)
            shows(page, "#jobs tr", r"later\.txtqueued")
            shows(page, "#links tr", "-bit activations")
            sender, peer = page.evaluate(LEFT_EDGES)
            assert sender < peer

            cluster.services[cluster.status().jobs[0].nodes[1]].send_signal(signal.SIGTERM)
            shows(page, ".node", "stopped")
            shows(page, "#events li", "is leaving: planning again")
            shows(page, "#cause", r"^Compute")
            shows(page, "#state.good", "training")

            cluster.services["scheduler"].kill()
            shows(page, "#trouble code", "^hecopipe scheduler$")
            shows(page, "#state.quiet", "^unknown$")
            assert page.locator(".badge.good").count() == 0


@needs("chromium")
def test_it_says_when_no_scheduler_answers():
    with dashboard(f"127.0.0.1:{free_port()}") as url, open_page(url) as page:
        shows(page, "#trouble", "no scheduler answers")
        shows(page, "#cause-title", "No job yet")
        assert answer(url + "health") == 200


def test_it_only_reads_and_only_under_its_own_names():
    with dashboard(f"127.0.0.1:{free_port()}", "--allow-host=Lab.example.org") as url:
        for host in ("localhost:1", "[::1]", "laptop.local", "lab.example.org:7480"):
            assert answer(url + "state.json", Host=host) == 200
        assert answer(url + "state.json", Host="other.example.org") == 403
        assert answer(url, Host="[") == 400
        assert answer(url + "../server.py") == 404
        assert answer(url + "chat", "POST") == 404
        assert_refused(hecopipe("dashboard", f"--listen={url[7:-1]}"), "another --listen")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--containers=x", "--scenario=loss"], "--scenario"),
        (["--containers=x", "--scheduler=127.0.0.1:1"], "for a local run"),
        (["--containers=x"], "needs a Docker engine"),
        (["--dashboard", "--detach", "--scheduler=127.0.0.1:1"], "hecopipe dashboard"),
    ],
)
def test_what_cannot_work_is_refused(options, words, tiny_gpt2, text_file, tmp_path):
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path / 'out'}"
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    assert_refused(hecopipe("train", *files, *options, environment=no_engine), words)


def test_another_address_than_loopback_has_to_be_asked_for():
    assert_refused(hecopipe("dashboard", "--listen=0.0.0.0:0"), "--insecure")
