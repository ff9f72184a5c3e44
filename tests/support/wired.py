"""Real stages in one process, whose messages and codec tasks come in a seeded random order."""

import random
from collections import defaultdict, deque
from concurrent.futures import Future

import torch

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.model.config import parse_config
from hecopipe.model.config_files import write_config
from hecopipe.model.executor import StageExecutor
from hecopipe.model.export import export_adapter, export_model
from hecopipe.model.merging import write_merged
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import STEPS_AHEAD, StepRequest
from hecopipe.rpc.envelope import decode_envelope, encode_envelope
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.model_files import ModelRef
from hecopipe.training.snapshot import read_parts
from hecopipe.training.stage import PipelineStage


class WiredPipeline:
    def __init__(self, folder, spec, split, *, ring=False, delivery_seed=0, device="cpu", **plan):
        self.folder, self.spec = folder, spec
        self.config = parse_config((folder / "config.json").read_text())
        self.structure = find_structure(tiny_model(self.config))
        self._flying, self.settings, self._device = [], CodecSettings(), torch.device(device)
        self._random = random.Random(delivery_seed)
        blocks = {f"n{i}": count for i, count in enumerate(split)}
        self._coding, self.most_open = deque(), 0
        plan |= {"recompute": spec.recompute, "staleness": int(spec.staleness == "1")}
        self._load(make_plan(blocks, ring=ring, **plan))

    def _load(self, plan):
        self.plan, self._rounds, self.snapshots = plan, 0, []
        model, self.stages = (self.folder, self.config, self.structure), {}
        for node in plan.nodes:
            executor = StageExecutor.load(
                *model, plan.segments_of(node), self.spec, self._device, recompute=plan.recompute
            )
            self.stages[node] = PipelineStage(
                executor,
                plan,
                node,
                send=self._send,
                offload=self._offload,
                settings=self.settings,
                save=self._save,
            )

    def move_to(self, plan, checkpoint_store):
        """By the checkpoint that the last round saved."""
        files = [
            part.file for snapshot in self.snapshots for part in snapshot.write(checkpoint_store)
        ]
        self._load(plan)
        for stage in self.stages.values():
            stage.restore(read_parts(checkpoint_store, files))

    def _save(self, snapshot):
        self.snapshots.append(snapshot)

    def _send(self, node, message):
        self._flying.append((node, encode_envelope(1, message)))

    def _offload(self, task):
        self._coding.append((task, Future()))
        return self._coding[-1][1]

    def run_step(self, rows, step=0, lr=0.0, checkpoint=""):
        """The mean loss. The nodes' reports are left in `reports`."""
        return self.run_steps([(rows, step, lr, checkpoint)])[0]

    def run_steps(self, steps):
        """The mean losses, with as many steps sent ahead as the scheduler would."""
        waiting, sent, reports, losses = deque(steps), deque(), defaultdict(list), []
        while waiting or sent:
            while waiting and len(sent) < STEPS_AHEAD:
                sent.append(self._request(*waiting.popleft()))
            while len(reports[sent[0].index]) < len(self.stages):
                self._tick(reports)
            self.reports = reports[(done := sent.popleft()).index]
            losses.append(sum(report.loss_sum for report in self.reports) / done.target_tokens)
        return losses

    def _request(self, rows, step, lr, checkpoint=""):
        microbatches = split_batch(rows, self.spec.microbatches or 2, self.plan.slices)
        work = StepRequest(self._rounds, step, lr, count_targets(rows), microbatches, checkpoint)
        self._rounds += 1
        for node in self.stages:
            self._send(node, work.for_node(self.plan, node, self.spec))
        return work

    def _tick(self, reports):
        worked = [stage.advance() for stage in self.stages.values()]
        self.most_open = max(self.most_open, *(len(each._open) for each in self.stages.values()))
        assert any(worked) or self._flying or self._coding, "the pipeline is stuck"
        if self._coding and self._random.random() < 0.7:
            task, done = self._coding.popleft()
            done.set_result(task())
        if self._flying and self._random.random() < 0.7:
            node, data = self._flying.pop(self._random.randrange(len(self._flying)))
            message = decode_envelope(data, [1])[1]
            if node == SCHEDULER:
                reports[message.round].append(message)
            else:
                self.stages[node].accept(message)

    def train(self, batches):
        count, peak = len(batches), self.spec.peak_lr
        return self.run_steps(
            (rows, step, learning_rate(step, count, peak, None))
            for step, rows in enumerate(batches, 1)
        )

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
        return export(self.folder, self.spec, self.plan, trained, out)


def export(base, spec, plan, trained, out):
    """Write what a job would, but for the tokenizer, and return the model's folder."""
    config = parse_config((base / "config.json").read_text())
    parts, widens = (config, find_structure(tiny_model(config))), True
    if spec.full:
        export_model(base, *parts, plan, trained, out / "model")
    else:
        merge = export_adapter(base, ModelRef(str(base)), *parts, spec, trained, out / "adapter")
        write_merged(merge, base, out / "adapter", out / "model")
        widens = merge.widens
    write_config(base, config, out / "model", widens=widens)
    return out / "model"
