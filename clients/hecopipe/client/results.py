"""Bringing a done job's results home. A LoRA run's model is merged here, if its base can be had."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError
from hecopipe.model.library import configure_libraries
from hecopipe.schema.request import MERGE_FILE, has_merged_weights
from hecopipe.schema.status import JobStatus
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef, check_index


class ResultFetcher:
    def __init__(
        self,
        client: SchedulerClient,
        job: JobStatus,
        folder: Path,
        on_transfer: Callable[[str, int, int], None],
        say: Callable[[str], None],
    ) -> None:
        self._client, self._job, self._folder = client, job, folder
        self._on_transfer, self._say = on_transfer, say

    def fetch(self) -> None:
        """Fill the folder. Files that an earlier try has left in it are not downloaded again."""
        results, folder = self._job.results, self._folder
        if MERGE_FILE not in (names := [file.name for file in results]) or has_merged_weights(
            names
        ):
            return self._download(results)
        from hecopipe.model import merging  # NumPy is slow to import

        self._download([file for file in results if not file.name.startswith("model/")])
        merge = merging.read_plan(folder)
        try:
            base = self._find(merge.base)
        except HecopipeError as error:
            self._say(f"the whole model is downloaded, since its base is not here ({error})")
            return self._download(self._client.merge(self._job.id).results)
        for file in (each for each in results if each.name.startswith("model/")):
            if file.matches(same := base / Path(file.name).name):
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(same, folder / file.name)
        self._download(results)
        on_bytes = partial(self._on_transfer, "merging")
        return merging.write_merged(merge, base, folder / "adapter", folder / "model", on_bytes)

    def _find(self, base: ModelRef) -> Path:
        """Return the folder that has exactly the job's base: where it was given, or the hub's."""
        folder = Path(base.name)
        if base.revision:
            configure_libraries()
            from hecopipe.model import hub

            cached = hub.cached(base.name, base.revision)
            if cached and self._is_base(cached[0], base):
                return cached[0]
            self._say(f"getting {base.name} from the hub, to merge the adapter into it")
            folder = hub.download(base.name, base.revision, weights=True)
        if not self._is_base(folder, base):
            raise HecopipeError(f"{folder} is missing or has changed")
        return folder

    def _is_base(self, folder: Path, base: ModelRef) -> bool:
        check_index(folder)
        return all(file.matches(folder / file.name) for file in base.files)

    def _download(self, files: Sequence[FileRef]) -> None:
        missing = [file for file in files if not file.matches(self._folder / file.name)]
        total, done = sum(file.size for file in missing), 0

        def on_bytes(size: int) -> None:
            self._on_transfer("downloading", done + size, total)

        for file in missing:
            self._client.download(self._job.id, file, self._folder / file.name, on_bytes)
            done += file.size
