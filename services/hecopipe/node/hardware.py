"""Everything in a node that needs torch. Import and use it only on the compute thread: the
import takes seconds, during which the node must answer health checks."""

from __future__ import annotations

import gc
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError
from hecopipe.gradcode.messages import DatasetInfo
from hecopipe.inference.stage import ServingStage
from hecopipe.model.config import parse_config
from hecopipe.model.cost import measure_costs
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision, choose_device, set_up_gpu, shares_host_memory
from hecopipe.model.executor import StageExecutor
from hecopipe.model.loading import load_segments
from hecopipe.model.structure import ModelStructure, count_weights, find_structure, tiny_model
from hecopipe.node import process
from hecopipe.schema.plan import FROZEN_BYTES, Capacity, Plan, Segment, Weights
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import size
from hecopipe.training.coded.learner import Learner
from hecopipe.training.coded.text import TextLearner
from hecopipe.training.coding_cost import measure_coding


class Hardware:
    """Measures a node's torch device, and loads models onto it."""

    def __init__(self, device: str, gpu: int, threads: int | None, budget_bytes: int) -> None:
        process.tune_allocator(frugal=bool(budget_bytes))
        process.lower_thread_priority()
        (self.device, self.advice), self.budget_bytes = choose_device(device, gpu), budget_bytes
        set_up_gpu(self.device)
        if threads:
            torch.set_num_threads(threads)
        self.threads = torch.get_num_threads()
        # A full collection over the libraries' objects would stall the links for 100 ms or more.
        gc.freeze()

    def adopt_codec_thread(self) -> None:
        """Set up the calling thread to code tensors, on one core, beside the compute thread."""
        process.lower_thread_priority()
        set_up_gpu(self.device)
        torch.get_num_threads()  # or torch would later set this thread's count to the default
        torch.set_num_threads(1)

    def measure(self, config_json: str, spec: TrainSpec) -> Capacity:
        config, structure = _architecture(config_json)
        costs = measure_costs(config, structure, spec, self.device)
        coding = measure_coding(config.get_text_config().hidden_size, spec, self.device)
        self.free_memory()
        idle, free = machine.own_memory_bytes(), self._free_bytes()
        costs = replace(costs, budget_bytes=self.budget_bytes, idle_bytes=idle, **coding._asdict())
        if self.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self.device).uuid
            return replace(costs, machine=f"{machine.identity()}/{gpu}", memory_bytes=free)
        slots = max(1, machine.cores() // self.threads)
        return replace(costs, machine=machine.identity(), memory_bytes=free, slots=slots)

    def load_stage(self, folder: Path, plan: Plan, node: str, spec: TrainSpec) -> StageExecutor:
        process.tune_allocator(frugal=plan.frugal)
        model = folder, *_structure_in(folder), plan.segments_of(node)
        return StageExecutor.load(*model, spec, self.device, recompute=plan.recompute)

    def load_serving(self, folder: Path, segment: Segment, spec: TrainSpec) -> ServingStage:
        config, structure = _structure_in(folder)
        model = load_segments(folder, config, structure, [segment], self.device, spec.frozen)
        return ServingStage(StageExecutor(CutModel(model, structure), spec, self.device), segment)

    def load_learner(self, folder: Path, spec: TrainSpec, dataset: DatasetInfo) -> Learner:
        if not dataset.labels:
            config, structure = _structure_in(folder)
            self._check_fits(count_weights(config, structure), spec)
            whole = folder, config, structure, Plan.whole(structure.blocks).segments
            executor = StageExecutor.load(*whole, spec, self.device, recompute=spec.recompute)
            return TextLearner(executor)
        from hecopipe.model import classifier
        from hecopipe.training.coded.images import ImageLearner

        model = classifier.load_classifier(folder, dataset.labels, spec.seed)
        processor = classifier.processor_from_json(dataset.processor_json)
        return ImageLearner(model, processor, spec, self.device)

    def precision(self, spec: TrainSpec) -> str:
        return str(Precision.for_training(self.device, spec))

    def free_memory(self) -> None:
        gc.collect()  # the wrappers on a model's blocks form reference cycles
        process.tune_allocator(frugal=bool(self.budget_bytes))
        machine.trim_heap()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        elif self.device.type == "mps":
            torch.mps.empty_cache()

    def _free_bytes(self) -> int:
        if shares_host_memory(self.device):  # there CUDA would count the page cache as used
            return machine.free_memory_bytes()
        return torch.cuda.mem_get_info(self.device)[0]

    def _check_fits(self, weights: Weights, spec: TrainSpec) -> None:
        """Raise unless the weights and their gradient fit. No planner checks this for a worker."""
        values = weights.held(Plan.whole(weights.blocks).segments)
        need = values * (8 if spec.full else FROZEN_BYTES.get(spec.frozen, 4))
        available = min(self.budget_bytes or need, self._free_bytes())
        if need > available:
            raise HecopipeError(
                f"the model does not fit: a worker needs over {size(need)} and there is "
                f"{size(available)} to use. Split it, with --stages"
            )


def _structure_in(folder: Path) -> tuple[PreTrainedConfig, ModelStructure]:
    return _architecture((folder / "config.json").read_text("utf-8-sig"))


@lru_cache(maxsize=1)
def _architecture(config_json: str) -> tuple[PreTrainedConfig, ModelStructure]:
    config = parse_config(config_json)
    return config, find_structure(tiny_model(config))
