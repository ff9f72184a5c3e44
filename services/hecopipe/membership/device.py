"""What a paired device keeps in its state folder: its key, its cluster's roster and addresses."""

from __future__ import annotations

import fcntl
import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.membership.roster import Member, Roster
from hecopipe.rpc.address import Address
from hecopipe.rpc.certs import SHARED_NAME, Certs, fingerprint_of, make_device_certificate
from hecopipe.storage.files import Reloaded
from hecopipe.storage.scratch import hold
from hecopipe.storage.stored import read_versioned, write_versioned

FORMAT_VERSION = 1
DEFAULT_PORT = 7470
# A device's services listen on consecutive ports, of which the scheduler's is the first.
NODE_OFFSET, MEMBERS_OFFSET, PAIRING_OFFSET, PORT_COUNT = 1, 2, 3, 4
NOT_A_MEMBER = "this device is in no cluster: run `hecopipe start`, or `hecopipe join CODE`"
REVOKED = "this device was revoked: to come back, run `hecopipe join` with a new code"


def default_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "hecopipe"


@dataclass(frozen=True)
class Identity:
    certificate: str
    key: str = field(repr=False)

    @classmethod
    def new(cls) -> Identity:
        return cls(*(each.decode() for each in make_device_certificate()))


@dataclass(frozen=True)
class Settings:
    cluster: str
    identity: Identity
    code_label: str = ""  # the public part of the code that it joined with
    host: str = "0.0.0.0"
    port: int = 0  # the first; 0 until it has chosen
    is_port_given: bool = False
    scheduler_hint: str = ""  # where the user said that the scheduler is
    options: dict[str, list[str]] = field(default_factory=dict)  # for its services, by flag


@dataclass(frozen=True)
class _Addresses:
    by_fingerprint: dict[str, str] = field(default_factory=dict)


class Device:
    """Its roster and addresses are read again whenever another process has changed them."""

    def __init__(self, state: Path, settings: Settings) -> None:
        self.state, self.settings = state, settings
        self.folder = state / f"cluster-{settings.cluster}"
        self.fingerprint = fingerprint_of(settings.identity.certificate.encode())
        roster, self._addresses = self.folder / "roster.json", self.folder / "addresses.json"
        self._roster = Reloaded([roster], lambda: read_versioned(roster, FORMAT_VERSION, Roster))
        self._certs = Reloaded([roster], self._read_certs)
        self._heard = Reloaded([self._addresses], self._read_addresses)

    @classmethod
    def find(cls, state: Path | None) -> Device | None:
        state = (state or default_state()).expanduser().absolute()
        if not os.path.lexists(path := state / "device.json"):
            return None
        try:
            device = cls(state, read_versioned(path, FORMAT_VERSION, Settings))
            device.roster  # noqa: B018 (it reads the file)
        except (InputError, OSError) as error:
            raise InputError(
                f"cannot use this device's membership: {describe(error)}. If that lasts, delete "
                f"{path} and join again"
            ) from None
        return device

    @classmethod
    def of_member(cls, state: Path | None) -> Device:
        if (device := cls.find(state)) is None or device.is_revoked:
            raise InputError(REVOKED if device else NOT_A_MEMBER)
        return device

    @classmethod
    def found_cluster(cls, state: Path, name: str) -> Device:
        identity = Identity.new()
        founder = Member(name, identity.certificate)
        roster = Roster(secrets.token_hex(8), founder.fingerprint, ()).admitting(founder)
        return cls.create(state, Settings(roster.cluster, identity), roster)

    @classmethod
    def create(cls, state: Path, settings: Settings, roster: Roster) -> Device:
        """Make this a member. What it kept for another cluster stays in that one's folder."""
        device = cls(state.expanduser().absolute(), settings)
        device.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_versioned(device.folder / "roster.json", FORMAT_VERSION, roster)
        device.save(settings)
        return device

    @property
    def roster(self) -> Roster:
        return self._roster.get()

    @property
    def name(self) -> str:
        return self.roster.name_of(self.fingerprint)

    @property
    def is_leader(self) -> bool:
        return self.roster.leader == self.fingerprint

    @property
    def is_revoked(self) -> bool:
        return self.roster.find(self.fingerprint) is None

    @property
    def certs(self) -> Certs:
        return self._certs.get()

    def certs_for(self, member: Member) -> Certs:
        """Return credentials for a connection on which only that member can answer."""
        return replace(self.certs, authority=member.certificate.encode(), reload=None)

    def save(self, settings: Settings) -> None:
        write_versioned(self.state / "device.json", FORMAT_VERSION, settings, is_secret=True)
        self.settings = settings

    def change_roster(self, change: Callable[[Roster], Roster]) -> None:
        with (self.folder / "roster.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (roster := change(before := self.roster)) != before:
                write_versioned(self.folder / "roster.json", FORMAT_VERSION, roster)

    def addresses(self) -> Mapping[str, Address]:
        """Return where the members were last heard, by fingerprint, with their first ports."""
        return self._heard.get()

    def remember(self, addresses: dict[str, Address]) -> None:
        roster, known = self.roster, self.addresses()
        kept = {key: each for key, each in {**known, **addresses}.items() if roster.find(key)}
        if kept != known:
            texts = {key: str(each) for key, each in kept.items()}
            write_versioned(self._addresses, FORMAT_VERSION, _Addresses(texts))

    def own_address(self) -> Address:
        address = Address(self.settings.host, self.settings.port or DEFAULT_PORT, self.certs)
        return replace(address, host="127.0.0.1") if address.is_wildcard else address

    def scheduler(self) -> Address:
        """Return where the scheduler was last heard. The address can be asked for a newer one."""
        known = self.own_address() if self.is_leader else self.addresses().get(self.roster.leader)
        if known is None:
            raise HecopipeError(
                "this device has not found its scheduler: is `hecopipe join` running?"
            )
        return replace(known, certs=self.certs, relocate=self.scheduler)

    def _read_addresses(self) -> dict[str, Address]:
        with suppress(InputError, OSError):  # they are found again
            found = read_versioned(self._addresses, FORMAT_VERSION, _Addresses).by_fingerprint
            return {key: Address.parse(text, insecure=True) for key, text in found.items()}
        return {}

    def _read_certs(self) -> Certs:
        roster, identity = self.roster, self.settings.identity
        return Certs(
            "".join(member.certificate for member in roster.members).encode(),
            identity.certificate.encode(),
            identity.key.encode(),
            SHARED_NAME,
            roster.cluster,
            {member.fingerprint: member.name for member in roster.members},
            lambda: self.certs,
        )


def lock_device(state: Path) -> bool:
    """Claim the device until this process ends. Return False if another process has."""
    descriptor = os.open(state / "device.lock", os.O_CREAT | os.O_RDONLY, 0o600)
    try:
        hold(descriptor)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True
