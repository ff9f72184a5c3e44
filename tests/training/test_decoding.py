"""Real serving stages in one process, beside transformers' own `generate`."""

import json

import pytest
import torch

from hecopipe.core.errors import InputError
from hecopipe.inference import stage as stage_module
from hecopipe.inference.sampling import sample
from hecopipe.inference.stage import ServingStage
from hecopipe.inference.text_processor import TextProcessor
from hecopipe.model.config import parse_config
from hecopipe.model.cut import CutModel
from hecopipe.model.executor import StageExecutor
from hecopipe.model.loading import load_segments
from hecopipe.model.parity import can_cache
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.decoding import MAX_REQUESTS, Answer, Decode, Forget, Sampling
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.serve_spec import GenerateSpec
from hecopipe.schema.spec import TrainSpec
from support.models import ARCHITECTURES, LIVELY, MULTIMODAL, greedy, write_model

CPU = torch.device("cpu")
PROMPT = [5, 200, 17, 99, 3, 64, 128]


class Stages:
    def __init__(self, folder, split=(0, 1, 3, 0), device=CPU):
        config = parse_config((folder / "config.json").read_text())
        structure = find_structure(tiny_model(config))
        self.is_cached = can_cache(config, structure)
        self.stages = []
        for segment in make_plan(dict(enumerate(split)), ring=False).segments:
            cut = CutModel(load_segments(folder, config, structure, [segment], device), structure)
            executor = StageExecutor(cut, TrainSpec(codec="fp32"), device)
            self.stages.append(ServingStage(executor, segment))

    def ask(self, question):
        for stage in self.stages:
            if isinstance(question := stage.answer(question), Answer):
                assert not question.error
                return question
        raise AssertionError

    def generate(self, count):
        tokens, position = list(PROMPT), 0
        if self.is_cached:
            self.ask(Decode(1, 0, tuple(tokens[: (position := 3)])))
        for _ in range(count):
            answer = self.ask(
                Decode(1, position, tuple(tokens[position:]), Sampling(), self.is_cached)
            )
            position = len(tokens) * self.is_cached
            tokens.append(answer.token)
        return tokens[len(PROMPT) :]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *MULTIMODAL, "lfm2"])
@pytest.mark.slow
def test_greedy_tokens_are_those_of_transformers(architecture, tmp_path, device):
    mixed = {"layer_types": ["conv", "full_attention"] * 2, "num_key_value_heads": 2}
    folder = write_model(
        tmp_path, architecture, **LIVELY, **(mixed if architecture == "lfm2" else {})
    )
    stages, expected = Stages(folder, device=device), greedy(folder, PROMPT, 16)
    assert stages.is_cached
    assert len(set(expected)) > 3
    assert stages.generate(len(expected)) == expected
    if architecture == "lfm2":  # as for an architecture whose cache cannot be split
        stages.is_cached = False
        assert stages.generate(len(expected)) == expected


def test_caches_are_bounded_expire_and_say_so(tiny_gpt2, monkeypatch):
    stages = Stages(tiny_gpt2, [4])

    def is_gone(sequence):
        return stages.ask(Decode(sequence, 1, (1,))).has_expired

    for sequence in range(MAX_REQUESTS + 1):
        stages.ask(Decode(sequence, 0, (1,)))
    stages.stages[0].answer(Forget(1))
    assert [is_gone(sequence) for sequence in range(3)] == [True, True, False]
    monkeypatch.setattr(stage_module, "SEQUENCE_LIFE_S", 0)
    stages.stages[0].expire()
    assert is_gone(3)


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
    settings = {"repetition_penalty": 1.1, "eos_token_id": [7, 8], "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    text = TextProcessor(folder, parse_config((folder / "config.json").read_text())).begin(
        GenerateSpec(prompt="a"), 64
    )
    assert (text.sampling.repetition_penalty, text.sampling.temperature) == (1.1, 0)
    assert (text.add(8), text.finish) == ("", "end")
