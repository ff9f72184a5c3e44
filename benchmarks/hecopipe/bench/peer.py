"""Run one rank of the "peer" baseline: torch.distributed.pipelining (1F1B, gloo, fp32) on GPT-2.

The baseline gets every fair advantage. It calls the blocks directly, uses fused GELU and AdamW,
does not clip gradients, and exchanges nothing to keep tied embeddings equal.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from inspect import signature
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import GPT2LMHeadModel
from transformers.activations import NewGELUActivation

from hecopipe.bench.rank import Rank
from hecopipe.bench.workloads import Materials


class _Part(nn.Module):
    def __init__(self, model: Any, rank: Rank) -> None:
        super().__init__()
        body = model.transformer
        self.embeddings = nn.ModuleList([body.wte, body.wpe] if rank.number == 0 else [])
        self.blocks = nn.Sequential(*(body.h[index] for index in rank.blocks))
        self.head = nn.Sequential(*([body.ln_f, model.lm_head] if rank.is_last else []))

    def forward(self, x: torch.Tensor) -> Any:
        if self.embeddings:
            x = self.embeddings[0](x) + self.embeddings[1](torch.arange(x.shape[1]))
        return self.head(self.blocks(x))


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(rank: Rank, wait_for_start: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    spec, stages = rank.spec, len(rank.split)
    model = GPT2LMHeadModel.from_pretrained(Materials(rank.materials).model)
    if not spec.full:
        adapted = ["c_attn", "c_proj", "c_fc"]
        inject_adapter_in_model(
            LoraConfig(r=spec.rank, target_modules=adapted, fan_in_fan_out=True), model
        )
    part = _Part(model, rank).eval()
    del model
    for path, module in list(part.named_modules()):
        if isinstance(module, NewGELUActivation):
            part.set_submodule(path, torch.nn.GELU("tanh"))
    trained = [p for p in part.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained}], lr=spec.peak_lr, fused=True)

    wait_for_start()
    rendezvous, patience = f"file://{rank.scratch}/meet", timedelta(hours=1)
    dist.init_process_group("gloo", rendezvous, patience, stages, rank.number)
    stage = PipelineStage(part, rank.number, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, rank.microbatches, loss_fn=_loss)
    can_drop_logits = "return_outputs" in signature(schedule.step).parameters  # in newer torch
    options: dict[str, Any] = {"return_outputs": False} if can_drop_logits else {}
    for step in count(1):
        inputs, targets = rank.batch(step)
        target = targets if rank.is_last else None
        schedule.step(*([] if rank.number else [inputs]), target=target, **options)
        optimizer.step()
        optimizer.zero_grad()
        rank.record(step=step)
