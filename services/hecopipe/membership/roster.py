"""A cluster's list of members. Its certificates are the only ones that its devices trust."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from hecopipe.core.errors import InputError, LimitError, PeerError
from hecopipe.rpc.certs import check_device_certificate, fingerprint_of
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.status import check_node_name
from hecopipe.storage.stored import unpack

MAX_MEMBERS, MAX_REVOKED = 64, 4096
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class Member:
    name: str
    certificate: str  # in PEM

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.certificate.encode())


@dataclass(frozen=True)
class Roster:
    cluster: str
    leader: str  # the fingerprint of the member that runs the scheduler, which alone changes this
    members: tuple[Member, ...]
    revoked: tuple[str, ...] = ()
    term: int = 1  # counts takeovers
    serial: int = 1  # counts changes

    @classmethod
    def unpacked(cls, packed: bytes) -> Roster:
        roster = unpack(cls, packed)
        try:
            for member in roster.members[:MAX_MEMBERS]:
                check_node_name(member.name)
                check_device_certificate(member.certificate.encode())
        except (InputError, UnicodeError) as error:
            raise PeerError(f"a roster is not valid: {error}") from None
        is_small = len(roster.members) <= MAX_MEMBERS and len(roster.revoked) <= MAX_REVOKED
        is_named = re.fullmatch("[0-9a-f]{16}", roster.cluster)  # it becomes part of a path
        if not (is_small and is_named and roster.find(roster.leader)):
            raise PeerError("a roster is not valid")
        return roster

    @property
    def version(self) -> tuple[int, str, int]:
        """Orders rosters. The fingerprint decides between two takeovers at the same time."""
        return self.term, self.leader, self.serial

    def find(self, fingerprint: str) -> Member | None:
        return next((each for each in self.members if each.fingerprint == fingerprint), None)

    def name_of(self, fingerprint: str) -> str:
        return member.name if (member := self.find(fingerprint)) else "a revoked device"

    def admitting(self, newcomer: Member) -> Roster:
        """Add a member. A name that is taken gets a number."""
        check_device_certificate(newcomer.certificate.encode())
        if newcomer.fingerprint in self.revoked:
            raise InputError("this device's key was revoked")
        if self.find(newcomer.fingerprint):
            return self
        if len(self.members) >= MAX_MEMBERS:
            raise LimitError(f"the cluster has {MAX_MEMBERS} members already: revoke one")
        wanted = check_node_name(newcomer.name)[:_MAX_NAME_LENGTH]
        taken = {member.name for member in self.members}
        names = (f"{wanted}-{n}" if n > 1 else wanted for n in count(1))
        named = replace(newcomer, name=next(name for name in names if name not in taken))
        return replace(self, members=(*self.members, named), serial=self.serial + 1)

    def revoking(self, name: str) -> Roster:
        if (member := next((each for each in self.members if each.name == name), None)) is None:
            raise NotFoundError(f"no member is named {name[:100]!r}: see `hecopipe members`")
        if member.fingerprint == self.leader:
            raise InputError(
                f"{name} runs the scheduler: first run `hecopipe start --take-over` on another"
            )
        return replace(self.without([member.fingerprint]), serial=self.serial + 1)

    def without(self, fingerprints: Iterable[str]) -> Roster:
        revoked = tuple(dict.fromkeys((*self.revoked, *fingerprints)))[-MAX_REVOKED:]
        members = tuple(each for each in self.members if each.fingerprint not in revoked)
        return replace(self, members=members, revoked=revoked)

    def led_by(self, fingerprint: str) -> Roster:
        return replace(self, leader=fingerprint, term=self.term + 1, serial=self.serial + 1)

    def updated(self, other: Roster) -> Roster:
        """Return the later of two rosters. Only a revoked leader's revocations are undone."""
        if other.cluster != self.cluster or other.leader in self.revoked:
            return self
        if self.leader in other.revoked:
            return other
        return other.without(self.revoked) if other.version > self.version else self
