"""What the answer to a heartbeat tells a node about the checkpoints that it has parts of."""

from __future__ import annotations

from hecopipe.checkpoint.manifest import Name
from hecopipe.scheduler.server.job_queue import JobQueue
from hecopipe.schema.status import JobState, NodeInfo


def obsolete_checkpoints(jobs: JobQueue, node: NodeInfo) -> list[str]:
    """Return those of a node's checkpoints that it may delete.

    Those of unknown jobs stay, since they may be another scheduler's. So do those beyond what
    this scheduler knows of a job, since its state may be an old copy.
    """

    def is_obsolete(text: str) -> bool:
        name = Name.parse(text)
        if name and (job := jobs.find(name.job)):
            is_done = job.status.state is JobState.DONE
            known = job.status.step if is_done else job.catalog.latest_step
            return name.step <= known and not job.catalog.keeps(text)
        return name is not None and name.job in jobs.deleted_ids

    return list(filter(is_obsolete, node.checkpoints))


def lacking_manifests(jobs: JobQueue, node: NodeInfo) -> list[bytes]:
    lacking = set(node.checkpoints).difference(node.committed)
    owners = filter(None, map(jobs.find, {name.job for name in map(Name.parse, lacking) if name}))
    known = (each for job in owners for each in job.catalog.furthest_first())
    return [each.packed() for each in known if each.name in lacking]
