"""Real serving stages in one process, beside transformers' own `generate`."""

import json
from itertools import chain

import pytest
import torch
from safetensors.torch import save_file

from hecopipe.core.errors import InputError
from hecopipe.inference import stage as stage_module
from hecopipe.inference.sampling import sample
from hecopipe.inference.stage import ServingStage
from hecopipe.inference.text_processor import TextProcessor
from hecopipe.model.config import parse_config
from hecopipe.model.cut import CutModel
from hecopipe.model.executor import StageExecutor
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import adapter_key, add_lora
from hecopipe.model.parity import can_batch, can_cache
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.decoding import MAX_SEQUENCES, Answer, Decode, Forget, Sampling
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.serve_spec import GenerateSpec
from hecopipe.schema.spec import TrainSpec
from support.models import ARCHITECTURES, LIVELY, MULTIMODAL, greedy, load, write_model

CPU = torch.device("cpu")
PROMPT = [5, 200, 17, 99, 3, 64, 128]


class Stages:
    def __init__(self, folder, split=(0, 1, 3, 0), device=CPU):
        config = parse_config((folder / "config.json").read_text())
        structure = find_structure(tiny_model(config))
        self.is_cached, self.can_batch = can_cache(config, structure), can_batch(config, structure)
        self.stages, self.batches = [], []
        for segment in make_plan(dict(enumerate(split)), ring=False).segments:
            cut = CutModel(load_segments(folder, config, structure, [segment], device), structure)
            executor = StageExecutor(cut, TrainSpec(codec="fp32"), device)
            self.stages.append(ServingStage(executor, segment))

    def ask(self, *questions):
        """Each stage gets the questions in the order opposite to the one before."""
        answers = []
        for stage in self.stages:
            for question in reversed(questions):
                stage.accept(question)
            results = [*chain(*(batches := list(iter(stage.advance, []))))]
            self.batches += map(len, batches)
            questions = [each for each in results if isinstance(each, Decode)]
            answers += [each for each in results if isinstance(each, Answer)]
        assert not any(each.error for each in answers), answers
        return sorted(answers, key=lambda each: (each.sequence, each.index))

    def generate(self, prompts, count, first=1, **fields):
        rows = dict(enumerate(map(list, prompts), first))
        starts, cached = dict.fromkeys(rows, 0), self.is_cached
        for index in range(count):
            work = (
                Decode(
                    n,
                    starts[n],
                    tuple(row[starts[n] :]),
                    Sampling(),
                    cached,
                    index=index * cached,
                    **fields,
                )
                for n, row in rows.items()
            )
            for answer in self.ask(*work):
                starts[answer.sequence] = len(rows[answer.sequence]) * cached
                rows[answer.sequence].append(answer.token)
        return [row[-count:] for row in rows.values()]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *MULTIMODAL, "lfm2"])
@pytest.mark.slow
def test_greedy_tokens_are_those_of_transformers(architecture, tmp_path, device):
    mixed = {"layer_types": ["conv", "full_attention"] * 2, "num_key_value_heads": 2}
    changes = mixed if architecture == "lfm2" else {}
    folder = write_model(tmp_path, architecture, **LIVELY, **changes, eos_token_id=None)
    stages, prompts = Stages(folder, device=device), [PROMPT, PROMPT[:2]]
    expected = [greedy(folder, each, 10) for each in prompts]
    assert stages.is_cached
    assert stages.can_batch == (architecture not in ("qwen3_5", "lfm2"))
    assert len(set(expected[0])) > 3
    assert stages.generate(prompts, 10, max_batch=2 * stages.can_batch) == expected
    assert max(stages.batches) == 1 + stages.can_batch
    if architecture == "lfm2":  # as for an architecture whose cache cannot be split
        stages.is_cached = False
        assert stages.generate(prompts, 10, first=3) == expected


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.5, repetition_penalty=1.2, seed=3)])
def test_parts_of_a_prompt_in_any_order_and_drafts_change_no_token(sampling, tmp_path):
    stages, tokens = Stages(write_model(tmp_path, "mistral", **LIVELY)), list(PROMPT)
    for sequence in range(1, 7):
        tokens.append(stages.ask(Decode(sequence, 0, tuple(tokens), sampling))[0].token)

    def part(index, start, new, **fields):
        return Decode(9, start, tuple(new), index=index, max_batch=4, **fields)

    first, second = part(0, 0, tokens[:3]), part(1, 3, tokens[3:6], follows=True)
    wrong = [*tokens[6:9], tokens[9] + 1, tokens[10]]
    *_, answer = stages.ask(
        first, second, part(2, 6, wrong, follows=True, draft=4, sampling=sampling)
    )
    assert (answer.accepted, answer.token) == (2, tokens[9])
    (answer,) = stages.ask(part(3, 9, tokens[9:12], draft=2, sampling=sampling))
    assert (answer.accepted, answer.token) == (2, tokens[12])


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2_moe"])
def test_adapters_share_the_base(architecture, tmp_path):
    folder = write_model(tmp_path / "base", architecture, **LIVELY, eos_token_id=None)
    stages, expected = Stages(folder, [2, 2]), [greedy(folder, PROMPT, 6)]
    for number, rank in ((1, 2), (2, 5)):
        model = load(folder)
        add_lora(model, find_structure(model), TrainSpec(lora_rank=rank))
        trained = {
            adapter_key(n): p.data.normal_(0, 0.2)
            for n, p in model.named_parameters()
            if p.requires_grad
        }
        save_file(trained, tmp_path / "adapter")
        for stage in stages.stages:
            stage.add_adapter(number, tmp_path / "adapter")
        expected.append(model.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, -6:].tolist())
    assert len(set(map(tuple, expected))) == 3
    for sequence, number in enumerate([2, 0, 1, 0], 1):
        assert stages.generate([PROMPT], 6, sequence, adapter=number) == [expected[number]]


def test_caches_are_bounded_expire_and_say_so(tiny_gpt2, monkeypatch):
    stages = Stages(tiny_gpt2, [4])

    def go_on(sequence):
        return [each.has_expired for each in stages.ask(Decode(sequence, 1, (1,), index=1))]

    for sequence in range(MAX_SEQUENCES + 1):
        stages.ask(Decode(sequence, 0, (1,)))
    stages.stages[0].accept(Forget(1))
    assert list(map(go_on, range(3))) == [[True], [], [False]]
    monkeypatch.setattr(stage_module, "CACHE_LIFE_S", 0)
    stages.stages[0].expire()
    assert go_on(3) == [True]


def test_sampling():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log() + 5

    def shares(**settings):
        drawn = [
            sample(logits, [0], Sampling(**({"temperature": 1} | settings), seed=s))
            for s in range(600)
        ]
        return [drawn.count(token) / 600 for token in range(4)]

    assert shares() == pytest.approx([0.5, 0.3, 0.15, 0.05], abs=0.06)
    assert shares(top_k=2) == shares(top_p=0.7)
    assert shares(top_k=2) == pytest.approx([0.625, 0.375, 0, 0], abs=0.06)
    assert shares(temperature=1e-300) == [1, 0, 0, 0]
    assert shares(temperature=0, repetition_penalty=2.0) == [0, 1, 0, 0]
    assert shares(temperature=0, presence_penalty=0.3, frequency_penalty=0.3) == [0, 1, 0, 0]
    assert shares(temperature=0, presence_penalty=2.0, prompt_tokens=1) == [1, 0, 0, 0]


@pytest.fixture(scope="module")
def text_processor(tiny_gpt2):
    return TextProcessor(tiny_gpt2, parse_config((tiny_gpt2 / "config.json").read_text()))


@pytest.mark.parametrize(
    ("options", "pieces", "finish"),
    [
        ({}, ["a", "", "é", " ", "b", "c", ""], "end"),
        ({"max_new_tokens": 3}, ["a", "", "é"], "length"),
        ({"stop": (" bc",)}, ["a", "", "é", "", "", ""], "stop"),
        ({"stop": (" bd", "c!")}, ["a", "", "é", "", "", " b", "c"], "end"),
    ],
)
def test_text_comes_in_whole_characters_and_ends_before_a_stop(
    text_processor, options, pieces, finish
):
    said = text_processor.begin(GenerateSpec(prompt="aé bc"), 64).tokens
    text, tokens = text_processor.begin(GenerateSpec(prompt="é", **options), 64), iter([*said, 256])
    got = []
    while not text.finish:
        got.append(text.add(next(tokens)))
    assert (got, text.finish) == (pieces, finish)


def test_a_request_keeps_to_the_context(text_processor):
    assert text_processor.begin(GenerateSpec(prompt="a" * 60), 4096).most_tokens == 64
    for spec in (GenerateSpec(prompt="a" * 64), GenerateSpec(prompt="a" * 4_000_000)):
        with pytest.raises(InputError, match="no room in the model's context, of 64"):
            text_processor.begin(spec, 4096)
    with pytest.raises(InputError, match="no token 257"):
        text_processor.begin(GenerateSpec(tokens=(257,)), 4096)


def test_a_models_own_penalty_and_end_tokens_hold(tmp_path):
    folder = write_model(tmp_path, "gpt2")
    settings = {"repetition_penalty": 1.1, "eos_token_id": [7, 8], "do_sample": True, "top_k": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    processor = TextProcessor(folder, parse_config((folder / "config.json").read_text()))
    own = processor.begin(GenerateSpec(prompt="a", uses_defaults=True, top_p=0.5), 64).sampling
    assert (own.temperature, own.top_k, own.top_p) == (1, 9, 0.5)
    text = processor.begin(GenerateSpec(prompt="a"), 64)
    assert (text.sampling.repetition_penalty, text.sampling.temperature) == (1.1, 0)
    assert (text.add(8), text.finish) == ("", "end")
