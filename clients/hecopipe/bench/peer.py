"""One rank of the peer: mini under torch.distributed.pipelining (1F1B, gloo, fp32).

It gets every advantage that costs it no honesty: bare blocks, fused GELU and AdamW, no clipping,
and no exchange to keep the tied embeddings equal. The last rank prints its tokens per second.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoTokenizer, GPT2LMHeadModel

from hecopipe.bench.mini import BATCH_SIZE, LR, SEQ_LEN, STAGES
from hecopipe.model.loading import fuse_activations


class _Part(nn.Module):
    def __init__(self, model: Any, rank: int) -> None:
        super().__init__()
        body = model.transformer
        self.block = body.h[rank]
        self.embeddings = nn.ModuleList([body.wte, body.wpe] if rank == 0 else [])
        self.head = nn.Sequential(*([body.ln_f, model.lm_head] if rank == STAGES - 1 else []))

    def forward(self, x: torch.Tensor) -> Any:
        if self.embeddings:
            x = self.embeddings[0](x) + self.embeddings[1](torch.arange(x.shape[1]))
        return self.head(self.block(x))


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(
    model: Path, data: Path, rendezvous: str, rank: int, steps: int, microbatches: int
) -> None:
    torch.set_num_threads(1)
    text = data.read_text("utf-8")[: steps * BATCH_SIZE * (SEQ_LEN + 1)]
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    batches = torch.tensor(tokens[: len(text)]).view(steps, BATCH_SIZE, SEQ_LEN + 1)
    part = _Part(GPT2LMHeadModel.from_pretrained(model), rank)
    fuse_activations(part)
    optimizer = torch.optim.AdamW(part.parameters(), lr=LR, fused=True)

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=STAGES)
    stage = PipelineStage(part, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, microbatches, loss_fn=_loss)
    ends = []
    for batch in batches:
        inputs = [batch[:, :-1].contiguous()] if rank == 0 else []
        schedule.step(*inputs, target=batch[:, 1:].contiguous() if rank == STAGES - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.monotonic())
    dist.barrier()
    if rank == STAGES - 1:
        print((steps - 1) * BATCH_SIZE * SEQ_LEN / (ends[-1] - ends[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
