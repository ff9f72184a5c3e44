"""Everything in a node that needs torch. It is imported, and used, on the compute thread only:
the import takes seconds, during which the node must answer health checks."""

from __future__ import annotations

import gc
from functools import lru_cache
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hecopipe.model.anatomy import Anatomy, study, tiny_model
from hecopipe.model.config import parse_config
from hecopipe.model.cost import measure_costs
from hecopipe.model.device import Precision, choose_device
from hecopipe.plan import LayerCosts, Plan
from hecopipe.spec import TrainSpec
from hecopipe.training.stage import Send, Stage


class Hardware:
    def __init__(self, device: str, threads: int | None) -> None:
        self.device = choose_device(device)
        if threads:
            torch.set_num_threads(threads)
        self.threads = torch.get_num_threads()
        # A full collection over the libraries' objects would stall the links for 100 ms or more.
        gc.freeze()

    def measure(self, config_json: str, spec: TrainSpec) -> LayerCosts:
        costs = measure_costs(*_architecture(config_json), spec, self.device)
        self.free_memory()
        return costs

    def load(self, folder: Path, plan: Plan, node: str, spec: TrainSpec, send: Send) -> Stage:
        config, anatomy = _architecture((folder / "config.json").read_text("utf-8-sig"))
        return Stage(folder, config, anatomy, plan, node, spec, self.device, send)

    def precision(self, spec: TrainSpec) -> str:
        return str(Precision.for_training(self.device, spec))

    def free_memory(self) -> None:
        gc.collect()  # the gates on a model's blocks make cycles
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


@lru_cache(maxsize=1)
def _architecture(config_json: str) -> tuple[PreTrainedConfig, Anatomy]:
    config = parse_config(config_json)
    return config, study(tiny_model(config))
