"""Stores a sample of what today's code leaves on disk: `python -m formats.write_sample FOLDER`,
from tests/. Run it into a new folder whenever a format version goes up, and keep the old ones."""

import shutil
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from hecopipe.client.run_folder import RunFolder, RunRecord
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.model.library import configure_libraries
from hecopipe.schema.request import JobRequest
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef, list_model_files

COMMON = {"steps": 20, "seq_len": 16, "lr": 1e-3, "codec": "fp32", "checkpoint_seconds": 0.01}
STOPPED, UNFINISHED = "0000000a", "0000000b"
JOBS = {STOPPED: {"stages": 2}, UNFINISHED: {"workers": 2, "scheme": "dgd"}}


def main(folder):
    from support.cluster import wait_until
    from support.models import write_model
    from support.traps import TrappedCluster

    given = write_model(folder / "given", "gpt2", hidden_size=8, num_hidden_layers=2)
    model = ModelRef("tiny", files=list_model_files(given, "tiny"))
    (given / "sums.txt").write_text("".join(f"{a} and 1 make {a + 1}.\n" for a in range(60)))
    with tempfile.TemporaryDirectory() as scratch, TrappedCluster(Path(scratch)) as cluster:
        cluster.start_all("ab", f"--model-dir={given}")
        with cluster.slowed(), closing(SchedulerClient(cluster.addresses["scheduler"])) as client:
            for job, options in JOBS.items():
                spec = TrainSpec(**COMMON, **options, lora_rank=2)
                client.submit(
                    job, request := JobRequest(model, FileRef.of(given / "sums.txt"), None, spec)
                )
                wait_until(lambda: cluster.job().step > 3, "some steps")
                if job == STOPPED:
                    client.stop(job)
                    run = RunFolder(folder / "run")
                    run.write_record(
                        RunRecord(job, spec.model_dump(exclude_defaults=True), request)
                    )
                    run.close()
            cluster.services["scheduler"].send_signal(signal.SIGTERM)
            cluster.services["scheduler"].wait()
        rebuilt = shutil.ignore_patterns("jobs", ".lock")
        shutil.copytree(Path(scratch, "scheduler"), folder / "scheduler", ignore=rebuilt)


if __name__ == "__main__":
    configure_libraries()
    main(Path(sys.argv[1]).resolve())
