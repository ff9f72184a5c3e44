"""Real stages in one process, with their messages delivered in a seeded random order."""

import random

import torch

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.model.config import parse_config
from hecopipe.model.executor import StageExecutor
from hecopipe.model.export import export_adapter, export_model
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import StepRequest
from hecopipe.rpc.envelope import decode_envelope, encode_envelope
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.model_files import ModelRef
from hecopipe.training.snapshot import read_parts
from hecopipe.training.stage import PipelineStage


class WiredPipeline:
    def __init__(self, folder, spec, split, *, ring=False, delivery_seed=0, device="cpu"):
        self.folder, self.spec = folder, spec
        self.config = parse_config((folder / "config.json").read_text())
        self.structure = find_structure(tiny_model(self.config))
        self._flying, self.bits, self._device = [], {}, torch.device(device)
        self._random = random.Random(delivery_seed)
        blocks = {f"n{i}": count for i, count in enumerate(split)}
        self._load(make_plan(blocks, ring=ring, recompute=spec.recompute))

    def _load(self, plan):
        self.plan, self._rounds, self.snapshots = plan, 0, []
        model, self.stages = (self.folder, self.config, self.structure), {}
        for node in plan.nodes:
            executor = StageExecutor.load(
                *model, plan.segments_of(node), self.spec, self._device, recompute=plan.recompute
            )
            self.stages[node] = PipelineStage(
                executor, plan, node, send=self._send, advised_bits=self.bits, save=self._save
            )

    def move_to(self, plan, checkpoint_store):
        """By the checkpoint that the last round saved."""
        files = [
            part.file for snapshot in self.snapshots for part in snapshot.write(checkpoint_store)
        ]
        self._load(plan)
        for stage in self.stages.values():
            stage.optimizer.restore(read_parts(checkpoint_store, files))

    def _save(self, snapshot):
        self.snapshots.append(snapshot)

    def _send(self, node, message):
        self._flying.append((node, encode_envelope(1, message)))

    def run_step(self, rows, step=0, lr=0.0, checkpoint=""):
        """The mean loss. The nodes' reports are left in `reports`."""
        microbatches = split_batch(rows, self.spec.microbatches or 2)
        work = StepRequest(self._rounds, step, lr, count_targets(rows), microbatches, checkpoint)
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
                deliver(decode_envelope(data, [1])[1])
        return sum(report.loss_sum for report in self.reports) / work.target_tokens

    def train(self, batches):
        spec = self.spec
        return [
            self.run_step(rows, step, learning_rate(step, len(batches), spec.peak_lr, None))
            for step, rows in enumerate(batches, 1)
        ]

    @torch.no_grad()
    def logits(self, tokens):
        hidden = tokens.to(self._device)
        for segment in self.plan.segments:
            model = self.stages[segment.node].executor.cut
            hidden = model.hidden(hidden, segment.start, segment.end)
        return model.logits(hidden.flatten(0, 1)).view(*tokens.shape, -1).cpu()

    def export(self, out):
        out.mkdir(exist_ok=True)
        trained = {node: out / f"{node}.safetensors" for node in self.stages}
        for node, stage in self.stages.items():
            stage.save_trained(trained[node])
        common = self.config, self.structure, self.spec
        rows = export_model(self.folder, *common, self.plan, trained, out / "model")
        if not self.spec.full:
            export_adapter(ModelRef(str(self.folder)), *common, trained, rows, out / "adapter")
        return out / "model"
