"""A checkpoint's manifest: its name, its files, and the job that it belongs to."""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from hecopipe.core.errors import PeerError
from hecopipe.schema.request import JOB_ID_PATTERN, JobRequest
from hecopipe.storage.files import FileRef
from hecopipe.storage.stored import pack, unpack

FORMAT_VERSION = 1

_NAME = re.compile(rf"({JOB_ID_PATTERN})-step-(\d{{8,10}})-[0-9a-f]{{6}}", re.ASCII)


class Name(NamedTuple):
    job: str
    step: int

    def unique(self) -> str:
        """Return a name with a random suffix, so an old plan cannot overwrite a newer save."""
        return f"{self.job}-step-{self.step:08d}-{secrets.token_hex(3)}"

    @classmethod
    def parse(cls, text: str) -> Name | None:
        match = _NAME.fullmatch(text)
        return cls(match[1], int(match[2])) if match else None


@dataclass(frozen=True)
class Part:
    file: FileRef
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    """Describes a checkpoint. Data order and randomness follow from `request` and `step`."""

    name: str
    number: int  # counts up within a job, which `step` does not after a failure
    step: int
    request: JobRequest
    parts: tuple[Part, ...]

    @property
    def files(self) -> list[FileRef]:
        return [part.file for part in self.parts]

    def packed(self) -> bytes:
        return pack(self)

    @classmethod
    def unpacked(cls, packed: bytes) -> Manifest:
        manifest = unpack(cls, packed)
        if not ((name := Name.parse(manifest.name)) and name.step == manifest.step):
            raise PeerError("a manifest from a peer is damaged")
        return manifest
