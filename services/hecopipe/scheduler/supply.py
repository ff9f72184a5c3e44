"""Opening an epoch on a stage, and sending it what it lacks of the model."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from hecopipe.files import FileRef
from hecopipe.link.exchange import Exchange
from hecopipe.model_files import ModelRef
from hecopipe.plan import Plan
from hecopipe.rpc.address import Address
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.spec import TrainSpec

if TYPE_CHECKING:
    from hecopipe.scheduler.language_model import LanguageModel


@dataclass(frozen=True)
class Supply:
    epoch: int
    reference: ModelRef
    model: LanguageModel
    spec: TrainSpec
    plan: Plan
    addresses: Mapping[str, Address]
    exchange: Exchange
    note: Callable[[str], None]
    progress: Callable[[str], None]
    serves: bool = False

    async def open(
        self, node: StageClient, parts: Sequence[FileRef] = (), adapter: FileRef | None = None
    ) -> None:
        """A transfer that was broken off goes on from the last whole layer."""
        settings = self.epoch, self.reference, self.spec, self.plan, self.addresses, parts
        call = partial(node.open, *settings, serves=self.serves, adapter=adapter)
        folder, layers = self.model.folder, self.model.layers
        missing, different = await call()
        if different:
            self.note(f"node {node.name} has a different {different}, which is not used")
        own: list[FileRef] = []
        if any(file.name.endswith(".safetensors") for file in missing):
            own = await asyncio.to_thread(layers.of, self.plan.segments_of(node.name))
            missing, _ = await call(layers=own)
        paths = {file: (layers.folder if file in own else folder) / file.name for file in missing}
        await node.send_model(self.exchange, paths, self.note, self.progress)
