"""Real stages in one process, with their messages delivered in a seeded random order."""

import random

import torch

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.model.anatomy import study, tiny_model
from hecopipe.model.config import parse_config
from hecopipe.model.export import export_adapter, export_model
from hecopipe.model_files import ModelRef
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import Round
from hecopipe.rpc.envelope import seal, unseal
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.status import SCHEDULER
from hecopipe.training.snapshot import read_parts
from hecopipe.training.stage import Stage


class WiredPipeline:
    def __init__(self, folder, spec, split, *, ring=False, delivery_seed=0, device="cpu"):
        self.folder, self.spec = folder, spec
        self.config = parse_config((folder / "config.json").read_text())
        self.anatomy = study(tiny_model(self.config))
        self._flying, self.bits, self._device = [], {}, torch.device(device)
        self._random = random.Random(delivery_seed)
        blocks = {f"n{i}": count for i, count in enumerate(split)}
        self._load(make_plan(blocks, ring=ring, recompute=spec.recompute))

    def _load(self, plan):
        self.plan, self._rounds, self.snapshots = plan, 0, []
        common = self.folder, self.config, self.anatomy, plan
        self.stages = {
            node: Stage(*common, node, self.spec, self._device, self._send, self.bits, self._save)
            for node in plan.nodes
        }

    def move_to(self, plan, vault):
        """By the checkpoint that the last round saved."""
        files = [part.file for snapshot in self.snapshots for part in snapshot.write(vault)]
        self._load(plan)
        for stage in self.stages.values():
            stage.restore(read_parts(vault, files))

    def _save(self, snapshot):
        self.snapshots.append(snapshot)

    def _send(self, node, message):
        self._flying.append((node, seal(1, message)))

    def run_round(self, rows, step=0, lr=0.0, checkpoint=""):
        """The mean loss. The nodes' reports are left in `reports`."""
        microbatches = split_batch(rows, self.spec.microbatches or 2)
        work = Round(self._rounds, step, lr, count_targets(rows), microbatches, checkpoint)
        self._rounds += 1
        first, last = self.plan.segments[0].node, self.plan.segments[-1].node
        for node in self.stages:
            self._send(node, work.trimmed(inputs=node == first, targets=node == last))
        self.reports = []
        while len(self.reports) < len(self.stages):
            worked = [stage.advance() for stage in self.stages.values()]
            assert any(worked) or self._flying, "the pipeline is stuck"
            if self._flying and self._random.random() < 0.7:
                node, data = self._flying.pop(self._random.randrange(len(self._flying)))
                deliver = self.reports.append if node == SCHEDULER else self.stages[node].accept
                deliver(unseal(1, data))
        return sum(report.loss_sum for report in self.reports) / work.target_tokens

    def train(self, batches):
        spec = self.spec
        return [
            self.run_round(rows, step, learning_rate(step, len(batches), spec.peak_lr, None))
            for step, rows in enumerate(batches, 1)
        ]

    @torch.no_grad()
    def logits(self, tokens):
        hidden = tokens.to(self._device)
        for segment in self.plan.segments:
            model = self.stages[segment.node].model
            hidden = model.hidden(hidden, segment.start, segment.end)
        return model.logits(hidden.flatten(0, 1)).view(*tokens.shape, -1).cpu()

    def export(self, out):
        out.mkdir(exist_ok=True)
        trained = {node: out / f"{node}.safetensors" for node in self.stages}
        for node, stage in self.stages.items():
            stage.save_trained(trained[node])
        common = self.config, self.anatomy, self.spec
        export_model(self.folder, *common, self.plan, trained, out / "model")
        if not self.spec.full:
            export_adapter(ModelRef(str(self.folder)), *common, trained, out / "adapter")
        return out / "model"
