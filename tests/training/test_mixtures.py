"""Mixtures of experts: adapters on fused experts, and the balancing loss."""

import pytest
import torch
from peft import PeftModel

from hecopipe.data.rows import TokenSequence
from hecopipe.schema.spec import TrainSpec
from support.models import EXPERTS, GEMMA_LIKE, assert_same_weights, load, write_model
from support.reference import train_reference
from support.wired import WiredPipeline

pytestmark = pytest.mark.slow

TOKENS = torch.randint(256, (2, 4, 12), generator=torch.Generator().manual_seed(0)).tolist()
# Rows of unequal lengths, whose first token is not taught.
BATCHES = [
    [
        TokenSequence(row[: n - 1], [-1, *row[2:n]])
        for row, n in zip(batch, (12, 5, 9, 7), strict=True)
    ]
    for batch in TOKENS
]
MIXTURES = {
    "mixtral": {},
    "qwen3_moe": GEMMA_LIKE | EXPERTS,
    "gpt_oss": GEMMA_LIKE | {"num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("architecture", MIXTURES)
@pytest.mark.parametrize(
    "options", [{"microbatches": 4}, {"recompute": True}, {"full": True}], ids=str
)
def test_stages_train_the_experts_as_one_process_does(architecture, options, tmp_path):
    folder = write_model(
        tmp_path / "base", architecture, router_aux_loss_coef=0.5, **MIXTURES[architecture]
    )
    spec = TrainSpec(codec="fp32", lr=1e-3, **options)
    pipeline = WiredPipeline(folder, spec, [1, 2, 1])
    losses, expected = train_reference(folder, spec, BATCHES)
    assert pipeline.train(BATCHES) == pytest.approx(losses, abs=1e-5)
    exported, base = load(pipeline.export(tmp_path)), load(folder)
    assert_same_weights(exported, expected, tolerance=2e-4)
    stacks = (each.model.layers[1].mlp.experts.down_proj for each in (exported, base))
    assert not torch.allclose(*stacks, atol=1e-6)
    if not spec.full:
        adapted = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
        assert_same_weights(adapted, exported, tolerance=1e-6)


def test_a_run_that_began_without_them_has_no_expert_adapters_or_balancing(tmp_path):
    spec, losses = TrainSpec(codec="fp32", lr=1e-2, trains_experts=False), []
    for weight in (0.0, 5.0):
        folder = write_model(tmp_path / str(weight), "mixtral", router_aux_loss_coef=weight)
        pipeline = WiredPipeline(folder, spec, [2, 2])
        assert not any("experts" in name for name in pipeline.stages["n0"].optimizer.parameters)
        losses.append(pipeline.train(BATCHES))
    assert losses[0] == losses[1]
