"""Bringing back the weights of the step with the lowest held-out loss, to export them."""

from __future__ import annotations

import asyncio
from pathlib import Path

from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.storage.weight_files import tensors_in, write_tensors

# A smaller rise is within what compression and a few held-out rows add by chance.
_MIN_RISE_NATS = 0.01


async def fetch_best_weights(
    job: Job, workload: Workload, group: ReplicaGroup[StageClient] | None
) -> Path | None:
    """Return a file of the best step's trained tensors, or None if the last step's are to be used.

    A pipeline's checkpoint is on the nodes of its `group`.
    """
    totals, store = job.totals, job.catalog.checkpoint_store
    losses = {each["step"]: each["loss"] for each in totals.evaluations}
    best, last = losses.get(totals.best_step), totals.evaluations[-1]["loss"]
    if (
        not (workload.keeps_best and totals.best_step)
        or best is None
        or last < best + _MIN_RISE_NATS
    ):
        return None
    if group:
        await copy_best_checkpoint(job, group)
    manifest = job.catalog.of_step(totals.best_step)
    files = manifest.files if manifest else []
    if not manifest or len(await asyncio.to_thread(store.intact, files)) < len(files):
        job.note(f"step {totals.best_step} had the lowest held-out loss, but its weights are lost")
        return None
    job.note(
        f"the held-out loss rose from {best:.4f} at step {totals.best_step:,} to {last:.4f}, so "
        "the weights of that step are exported. --keep-last exports the last"
    )
    # The optimizer's state is named "parameter/what".
    weights = [t for file in files for t in tensors_in(store.path(file)) if "/" not in t.name]
    await asyncio.to_thread(write_tensors, weights, path := job.folder / "best.safetensors")
    return path


async def copy_best_checkpoint(job: Job, group: ReplicaGroup[StageClient]) -> None:
    """Have the plan's nodes send the scheduler the parts that it lacks."""
    if not (job.totals.best_step and (manifest := job.catalog.of_step(job.totals.best_step))):
        return
    for node in (group.nodes[member.name] for member in group.members):
        intact = await asyncio.to_thread(job.catalog.checkpoint_store.intact, manifest.files)
        if held := await node.find_parts([file for file in manifest.files if file not in intact]):
            await node.send_parts(group.plan_id, None, held)
            await group.exchange.parts.settle()
