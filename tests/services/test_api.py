"""`hecopipe serve` over three stages, through the official client, and the same run in llama.cpp.

The model is a tiny one. HECOPIPE_TEST_MODEL names a published one to tune in its place.
"""

import json
import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from hecopipe import client
from support.chat import write_chat_model
from support.cluster import assert_refused, hecopipe, start_hecopipe
from support.daemons import needs
from support.llama_cpp import llama_server
from support.models import load

PUBLISHED = os.environ.get("HECOPIPE_TEST_MODEL")
KEY, CACHE_TOKENS = "a-key-for-tests", 900
FACTS = {"What is red?": "A rose.", "What is blue?": "The sky, and the sea.", "Who?": "Ada, é."}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": '{"in": "Oslo"}'}}
CALLING = [
    {"role": "user", "content": "Wet?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "yes"},
    {"role": "assistant", "content": "Take a coat."},
]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def runs(_trapped, tmp_path_factory):
    """The base, and two LoRA runs of it: `faq`, which knows the facts, and `other`."""
    _trapped.heal()
    folder = tmp_path_factory.mktemp("runs")
    chats = [
        {"messages": [*user(q), {"role": "assistant", "content": a}]} for q, a in FACTS.items()
    ]
    data = folder / "chats.jsonl"
    data.write_text("\n".join(map(json.dumps, [*chats, {"messages": CALLING, "tools": TOOLS}])))
    common = {"data": data, "scheduler": _trapped.scheduler, "stages": 1, "samples": 0}
    common |= {"batch_size": 4, "codec": "fp32", "compute": "fp32"}
    if not (base := PUBLISHED):
        sizes = {
            "hidden_size": 64,
            "num_hidden_layers": 3,
            "max_position_embeddings": 2000,
            "tie_word_embeddings": True,
        }
        random = write_chat_model(folder / "random", **sizes)
        client.train(model=random, out=folder / "base", full=True, lr=6e-3, steps=120, **common)
        base = (folder / "base/model").rename(folder / "tiny")
    steps, lr = (30, 2e-3) if PUBLISHED else (2, 1e-3)
    client.train(model=base, out=folder / "faq", steps=steps, lr=lr, **common)
    client.train(
        model=base,
        out=folder / "other",
        steps=2,
        lr=0.05,
        lora_rank=3,
        trained_tokens=(2, 65),
        **common,
    )
    return {PUBLISHED or "tiny": base, "faq": folder / "faq", "other": folder / "other"}


@contextmanager
def serving(*options):
    run = start_hecopipe("serve", "--listen=127.0.0.1:0", *options)
    try:
        line = run.stdout.readline()
        assert line, run.communicate()[1]
        yield line.split()[-1]
    finally:
        run.terminate()
        assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 0


@pytest.fixture(scope="module")
def api(_trapped, runs):
    models = f"--model={runs['faq']}", f"--model={runs['other']}"
    options = f"--api-key={KEY}", "--stages=3", f"--cache-tokens={CACHE_TOKENS}"
    with serving(f"--scheduler={_trapped.scheduler}", *models, *options) as url:
        yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def reference(runs):
    """Returns the text that transformers and PEFT generate greedily."""
    base, tokenizer = next(iter(runs)), AutoTokenizer.from_pretrained(runs["faq"] / "model")
    models = {base: load(runs[base])}
    for name in ("faq", "other"):
        models[name] = PeftModel.from_pretrained(load(runs[base]), runs[name] / "adapter")

    def generate(name, prompt, count):
        if isinstance(prompt, str):
            tokens = torch.tensor([tokenizer.encode(prompt)])
        else:
            found = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
            tokens = torch.tensor([found["input_ids"]])
        settings = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count}
        new = models[name].generate(input_ids=tokens, do_sample=False, **settings)[0]
        return tokenizer.decode(new[tokens.shape[1] :], skip_special_tokens=True)

    return generate


def chat(api, messages, model="faq", **options):
    return api.chat.completions.create(model=model, messages=messages, **options)


def said(api, messages, model="faq", **options):
    return chat(api, messages, model, **options).choices[0].message.content


def test_the_models_are_the_runs_and_their_base(api, runs):
    assert {each.id for each in api.models.list()} == runs.keys()
    assert api.models.retrieve(base := next(iter(runs))).id == base
    assert chat(api, user("Who?"), str(runs["faq"])).model == "faq"


def test_a_chat_whole_and_streamed(api, runs):
    tokenizer = AutoTokenizer.from_pretrained(runs["faq"] / "model")
    for question, answer in FACTS.items():
        whole = chat(api, [{"role": "user", "content": [{"type": "text", "text": question}]}])
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
            answer,
            "stop",
        )
        prompt = tokenizer.apply_chat_template(user(question), add_generation_prompt=True)
        counts = len(prompt["input_ids"]), len(tokenizer.encode(answer)) + 1
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts
        *chunks, last = chat(
            api, user(question), stream=True, stream_options={"include_usage": True}
        )
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == answer
        assert [each.choices[0].finish_reason for each in chunks][-2:] == [None, "stop"]
        assert last.usage.total_tokens == sum(counts)


def test_stop_strings_limits_and_plain_completions(api, reference):
    assert said(api, user("What is blue?"), stop=["nothing", ", and"]) == "The sky"
    short = chat(api, user("What is blue?"), max_completion_tokens=2)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 2)
    expected = reference("other", "The sky is", 16)
    assert api.completions.create(model="other", prompt="The sky is").choices[0].text == expected
    chunks = api.completions.create(model="other", prompt=["The sky is"], stream=True)
    assert "".join(each.choices[0].text for each in chunks) == expected


def test_seeds_repeat_a_sample(api):
    options = {"temperature": 2, "top_p": 0.99, "max_tokens": 12, "frequency_penalty": 0.5}
    first, *others = (said(api, user("Go on"), "other", seed=s, **options) for s in (1, 1, 2, -3))
    assert first == others[0]
    assert len(set(others)) > 1


def test_greedy_text_is_that_of_transformers_alone_and_among_eight(api, runs, reference):
    prompts = ["Go on", "a b c d " * 20, "Repeat: one two three, one two three, one two", "Why?"]
    asked = [(name, user(text)) for name in runs for text in prompts][-11:]
    expected = [reference(name, messages, 24) for name, messages in asked]
    assert len(set(expected)) > 3

    def ask(each):
        return said(api, each[1], each[0], max_tokens=24)

    assert list(map(ask, asked[::2])) == expected[::2]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, asked)) == expected


def test_a_chats_prefix_is_not_computed_again(api, reference):
    first = chat(api, user("What is red?"))
    longer = [*user("What is red?"), first.choices[0].message.model_dump(), *user("Who?")]
    second = chat(api, longer, max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert second.choices[0].message.content == reference("faq", longer, 8)


def test_tool_calls(api):
    for choice in ("auto", "required", {"type": "function", "function": {"name": "rain"}}):
        (found,) = chat(api, CALLING[:1], tools=TOOLS, tool_choice=choice).choices
        (call,) = found.message.tool_calls
        assert (found.finish_reason, found.message.content) == ("tool_calls", None)
        assert call.function.model_dump() == CALL["function"]
    result = {"role": "tool", "tool_call_id": call.id, "content": "yes"}
    assert said(api, [CALLING[0], found.message, result], tools=TOOLS) == "Take a coat."
    with api.chat.completions.stream(model="faq", messages=CALLING[:1], tools=TOOLS) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"in": "Oslo"}
    without = chat(api, CALLING[:1], tools=TOOLS, tool_choice="none", max_tokens=30)
    assert not without.choices[0].message.tool_calls


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
UNKNOWN = {"type": "function", "function": {"name": "snow"}}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "gpt-4"}, 404, "model_not_found"),
        ({"temperature": 3}, 400, "'param': 'temperature'"),
        ({"messages": []}, 400, "'param': 'messages'"),
        ({"messages": [{"role": "boss", "content": ""}]}, 400, "the role 'boss'"),
        ({"messages": PICTURE}, 400, "not text"),
        ({"n": 2}, 400, "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
        ({"tools": TOOLS, "tool_choice": UNKNOWN}, 400, "not among the tools"),
        ({"stop": ["a"] * 65}, 400, "'param': 'stop'"),
        ({"messages": user("a b " * CACHE_TOKENS), "stream": True}, 400, "context_length_exceeded"),
        ({"messages": user("a" * (2 << 20))}, 413, "up to 2,097,152 bytes"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "invalid_api_key"),
    ],
)
def test_errors_have_openais_form(api, options, status, words):
    with pytest.raises(openai.APIStatusError) as raised:
        chat(api, **{"messages": user("Who?")} | options)
    assert raised.value.status_code == status
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    assert words in str(raised.value.body)


def endless(api, **options):
    """A request that goes on for as long as the cache has room, with that nearly all its own."""
    return api.completions.create(
        model="other", prompt=[5, 6, 7, 8] * 200, max_tokens=100, seed=0, stream=True, **options
    )


def test_requests_that_outgrow_the_cache_take_turns_and_an_abandoned_one_frees_it(api):
    def text(_):
        return "".join(each.choices[0].text for each in endless(api, temperature=0))

    with endless(api, temperature=2) as abandoned:
        next(abandoned)
    with pytest.raises(openai.APITimeoutError):
        api.with_options(timeout=0.01).completions.create(model="other", prompt=[9] * 800)
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(text, range(2)))) == 1


def test_a_lost_node_costs_a_pause(api, _trapped):
    def texts():
        options = {"temperature": 2, "seed": 1, "max_tokens": 60, "stream": True}
        return (
            each.choices[0].text
            for each in api.completions.create(model="other", prompt="a", **options)
        )

    expected, stream = list(texts()), texts()
    got = list(islice(stream, 2))
    _, lost, _ = (node.info.name for node in _trapped.status().nodes if node.state == "busy")
    _trapped.services[lost].kill()
    assert got + list(stream) == expected
    assert said(api, user("Who?")) == FACTS["Who?"]


def test_without_a_key_only_programs_on_this_machine_are_answered(runs, tmp_path):
    def status(url, **headers):
        try:
            with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
                return response.status
        except urllib.error.HTTPError as error:
            error.close()
            return error.code

    model = f"--model={runs['faq']}"
    assert_refused(hecopipe("serve", model, "--listen=0.0.0.0:0"), "HECOPIPE_API_KEY")
    assert_refused(
        hecopipe("serve", model, f"--model={runs['other']}/model"), "LoRA runs of one base"
    )
    with serving(model, "--stages=1") as url:
        assert said(openai.OpenAI(base_url=url, api_key="any"), user("Who?")) == FACTS["Who?"]
        assert status(f"{url}/models", Origin="https://example.org") == 403
        assert status(f"{url}/models", Host="example.org") == 403
        assert status(f"{url}/embeddings") == 404
        assert status(url.replace("v1", "health")) == 200
        assert_refused(hecopipe("serve", model, f"--listen={url[7:-3]}"), "another --listen")


@needs("llama-server")
def test_llama_cpp_answers_from_the_export_and_stops(runs, tmp_path):
    result = hecopipe("export", runs["faq"], f"--gguf={tmp_path / 'faq.gguf'}")
    assert result.returncode == 0, result.stderr
    tokenizer = AutoTokenizer.from_pretrained(runs["faq"] / "model")
    with llama_server(tmp_path / "faq.gguf") as server:
        assert server.tokenize(server.SAMPLE) == tokenizer.encode(server.SAMPLE)
        theirs = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
        for question, answer in FACTS.items():
            (found,) = chat(theirs, user(question), temperature=0, max_tokens=40).choices
            assert (found.message.content, found.finish_reason) == (answer, "stop")
