"""The checks that `hecopipe doctor` runs."""

from __future__ import annotations

import platform
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from hecopipe import client
from hecopipe.client.locating import find_scheduler
from hecopipe.client.members import list_members
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError
from hecopipe.membership.device import Device
from hecopipe.rpc.certs import read_certs
from hecopipe.schema.status import NodeStatus, duration

_RENEW_WITHIN = timedelta(days=14)
_SLOW_ROUND_TRIP_S = 0.1


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warning", "problem"]
    text: str


def examine(
    scheduler: str | None, certs: Path | None, insecure: bool, state: Path | None
) -> Iterator[Finding]:
    yield Finding("ok", f"here: Python {platform.python_version()}, {_listed(machine.versions())}")
    if advice := machine.clock_advice():
        yield Finding("warning", advice)
    try:
        if certs:
            yield from _certificates(certs)
        is_paired = not (scheduler or certs or insecure) and Device.find(state)
        if is_paired:
            yield from _members(Device.of_member(state))
        if scheduler or is_paired:
            address = find_scheduler(scheduler, certs, insecure, state)
            with client.Cluster(address) as cluster:
                yield from _cluster(cluster, str(address))
        else:
            yield from _own_device()
    except HecopipeError as error:
        yield Finding("problem", str(error))
    if insecure and not certs:
        yield Finding("warning", "with --insecure, anyone on the network can read and run jobs")


def _own_device() -> Iterator[Finding]:
    from hecopipe.model.device import choose_device

    device, advice = choose_device("auto")
    if advice:
        yield Finding("warning", f"this machine: {advice}")
    free = f"{machine.cores()} cores and {machine.free_memory_bytes() / 1e9:.1f} GB free"
    yield Finding("ok", f"a node here would compute on {device.type}, with {free}")
    yield Finding("ok", "to check a cluster and its links, join one or add --scheduler")


def _members(device: Device) -> Iterator[Finding]:
    members = list_members(device)
    yield Finding("ok", f"this is {device.name}, one of {len(members)} paired devices")
    for name in (each.name for each in members if not each.is_online):
        yield Finding("warning", f"{name} is offline: start it, or if it is gone, revoke it")


def _certificates(folder: Path) -> Iterator[Finding]:
    certs, now = read_certs(folder), datetime.now(timezone.utc)
    chain, authorities = map(x509.load_pem_x509_certificates, (certs.certificate, certs.authority))
    start, end = chain[0].not_valid_before_utc, chain[0].not_valid_after_utc
    if not any(_has_signed(each, chain[-1]) for each in authorities):
        yield Finding(
            "problem", f"{folder}: ca.crt did not sign tls.crt. Copy all three files again"
        )
    elif not start <= now <= end:
        span = f"from {start:%Y-%m-%d} to {end:%Y-%m-%d}"
        yield Finding(
            "problem", f"{folder}: tls.crt is valid only {span}. Renew it or fix the clock"
        )
    elif end - now < _RENEW_WITHIN:
        yield Finding("warning", f"{folder}: tls.crt expires on {end:%Y-%m-%d}: renew it")
    else:
        yield Finding("ok", f"certificates in {folder}, by {chain[0].issuer.rfc4514_string()}")
    if all(each.stat().st_mode & stat.S_IROTH for each in (folder, folder / "tls.key")):
        yield Finding("warning", f"every user here can read {folder / 'tls.key'}: chmod 600 it")


def _has_signed(authority: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _cluster(cluster: client.Cluster, address: str) -> Iterator[Finding]:
    nodes = cluster.status().nodes
    checks, versions = cluster.check_paths()
    yield Finding("ok", f"the scheduler at {address}: {_listed(versions)}")
    if versions.get("hecopipe") != machine.versions().get("hecopipe"):
        yield Finding("warning", "the scheduler's HeCoPipe version differs: install the same here")
    if not nodes:
        yield Finding(
            "problem",
            "no node has joined: start one with `hecopipe node --scheduler ...`, "
            "and give it half a minute",
        )
    for node in nodes:
        yield from _node(node, versions)
    for check in sorted(checks, key=lambda each: bool(each.trouble)):
        path = f"{check.sender} > {check.peer}: gRPC and UDP, {check.rtt_s * 1e3:.0f} ms"
        if check.trouble:
            yield Finding("problem" if check.grpc_problem else "warning", check.trouble)
        elif check.rtt_s > _SLOW_ROUND_TRIP_S:
            yield Finding("warning", f"{path}. That is slow: is Wi-Fi power saving on?")
        else:
            yield Finding("ok", path)


def _node(node: NodeStatus, expected: Mapping[str, str]) -> Iterator[Finding]:
    info = node.info
    name = f"node {info.name}"
    if node.state == "stopped":
        yield Finding("warning", f"{name} was stopped {duration(node.silent_s)} ago")
        return
    if node.state in ("silent", "lost"):
        yield Finding("problem", f"{name} has been silent for {duration(node.silent_s)}: is it on?")
        return
    if node.state == "stuck":
        yield Finding("problem", f"{name} is stuck in one operation: start it again")
    yield Finding("ok", f"{name} at {info.address}: {info.device}, {_listed(info.versions)}")
    if info.advice:
        yield Finding("warning", f"{name}: {info.advice}")
    for package in ("hecopipe", "transformers"):
        own, theirs = info.versions.get(package, ""), expected.get(package, "")
        if own.split(".")[:2] != theirs.split(".")[:2]:
            problem = f"{name} has {package} {own}, and the scheduler {theirs}: install one version"
            yield Finding("problem" if package == "hecopipe" else "warning", problem)


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
