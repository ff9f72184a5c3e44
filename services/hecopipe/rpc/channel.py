"""gRPC channels, with settings for a wireless network that has outages."""

from __future__ import annotations

from typing import Any, cast

import grpc

from hecopipe.rpc.address import Address

_OPTIONS = (
    # gRPC's own back-off grows to two minutes, long after a radio is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Slow on purpose: a quick keepalive breaks live streams under loss.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # which is what newer releases go by
    ("grpc.http2.max_pings_without_data", 0),
    # A new channel must be a new connection, not one that an outage has left backing off.
    ("grpc.use_local_subchannel_pool", 1),
    # The status of 1,024 finished jobs, with their files, is more than the usual 4 MB.
    ("grpc.max_receive_message_length", 32 << 20),
    # A proxy set for the internet cannot reach the user's own devices.
    ("grpc.enable_http_proxy", 0),
)
# What gRPC's errors say of a connection that was accepted and then went no further.
_SIGNS_OF_TLS_TROUBLE = ("handshake", "ssl", "tls", "socket closed", "reset by peer", "end of tcp")


def open_channel(address: Address) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _open(grpc.aio, address))


def open_blocking_channel(address: Address) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, address))


def hints_at_certs(error: grpc.RpcError) -> bool:
    return any(sign in (error.details() or "").lower() for sign in _SIGNS_OF_TLS_TROUBLE)


def _open(library: Any, address: Address) -> Any:
    target = f"dns:///{address}"  # spelled out, or a host named "unix" would be read as a scheme
    if address.certs is None:
        return library.insecure_channel(target, options=_OPTIONS)
    certs = address.certs.current()
    credentials = grpc.ssl_channel_credentials(certs.authority, certs.key, certs.certificate)
    name = "grpc.ssl_target_name_override", certs.peer_name
    return library.secure_channel(target, credentials, options=(*_OPTIONS, name))
