"""Channel settings for a network that fades."""

from __future__ import annotations

import grpc

from hecopipe.rpc.address import Address

CHANNEL_OPTIONS = (
    # gRPC's own back-off grows to two minutes, long after a radio is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # Slow on purpose: a quick keepalive breaks live streams under loss.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A new channel must be a new connection, not one that an outage has left backing off.
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy set for the internet cannot reach the user's own devices.
    ("grpc.enable_http_proxy", 0),
)


def open_channel(address: Address) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(target(address), options=CHANNEL_OPTIONS)


def target(address: Address) -> str:
    # Spelled out, or a host named "unix" would be read as a scheme.
    return f"dns:///{address}"
