"""The options that several commands share, and the helpers that declare and read them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe import client
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER


def option(text: str, metavar: str, default: str | None = None, **settings: Any) -> Any:
    """Declare an option with a value. `default` tells, for the help, what None stands for."""
    return typer.Option(help=text, metavar=metavar, show_default=default or True, **settings)


def argument(text: str, metavar: str, default: str | None = None) -> Any:
    return typer.Argument(help=text, metavar=metavar, show_default=default or True)


def flag(name: str, text: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", help=text, **settings)


def env_option(name: str, text: str, metavar: str, default: str | None = None, **more: Any) -> Any:
    """Declare an option that can also be set by the environment variable HECOPIPE_NAME."""
    variable = "HECOPIPE_" + name.upper().replace("-", "_")
    return flag(name, text, envvar=variable, metavar=metavar, show_default=default or True, **more)


Json = Annotated[bool, flag("json", "Print the result as JSON.")]

# How to reach a cluster.
SchedulerAddress = Annotated[
    str | None,
    env_option(
        "scheduler",
        "Connect to the scheduler at this address.",
        "HOST:PORT",
        f"this device's cluster, or else {DEFAULT_SCHEDULER}",
    ),
]
DeviceState = Annotated[
    Path | None,
    env_option("state", "This device keeps its membership here.", "DIR", "~/.local/state/hecopipe"),
]
OnCluster = Annotated[
    bool | None, flag("cluster", "Use the cluster that this device has started or joined.")
]
OptionalScheduler = Annotated[
    str | None,
    env_option("scheduler", "Use the cluster of this scheduler.", "HOST:PORT", "a local cluster"),
]
Certs = Annotated[
    Path | None, env_option("certs", "Use mutual TLS, with a folder from `hecopipe certs`.", "DIR")
]
INSECURE = flag("insecure", "Allow plaintext beyond this machine.", envvar="HECOPIPE_INSECURE")
Insecure = Annotated[bool, INSECURE]

# How to start a local cluster. From here on, options are None unless they are given, so that
# --config and --resume can fill them in.
Device = Annotated[
    str | None, option("Run local nodes on this device.", "auto|cpu|cuda|mps", "auto")
]
Threads = Annotated[
    int | None, option("Give each local node N compute threads.", "N", "an equal share")
]
Scenario = Annotated[
    str | None,
    option(
        "Emulate Wi-Fi between local nodes: stable, mobility, loss, mobility-loss, obstruction, "
        "a scenario file or a bandwidth trace.",
        "NAME|FILE",
    ),
]

# How to read data.
SeqLen = Annotated[
    int | None,
    option("Limit each sequence to N tokens.", "N", "128; for prompts and chats, up to 1,024"),
]
TextColumn = Annotated[str | None, option("Read plain text from this field.", "NAME")]
PromptColumn = Annotated[str | None, option("Read each prompt from this field.", "NAME")]
CompletionColumn = Annotated[str | None, option("Read each answer from this field.", "NAME")]
MessagesColumn = Annotated[str | None, option("Read each chat's turns from this field.", "NAME")]
DataFormat = Annotated[
    str | None, option("Read the data in this format.", "text|json|csv", "detected")
]
Encoding = Annotated[
    str | None, option("Read the data in this encoding, such as cp1251.", "NAME", "detected")
]
Raw = Annotated[bool | None, flag("raw", "Do not apply a chat template to prompts.")]

# How to lay out and run the model.
Stages = Annotated[
    int | None, option("Split the model over N nodes.", "N", "4; on a cluster, all of them")
]
LocalSteps = Annotated[
    str | None,
    option(
        "Let each of the --workers take at least N steps by itself before their changes are "
        "averaged, and train on through outages. auto takes as few as the links allow.",
        "auto|N",
    ),
]
Split = Annotated[
    str | None, option("Give each stage this many transformer blocks.", "N,N,...", "planned")
]
Microbatches = Annotated[
    int | None, option("Split each batch into N microbatches.", "N", "planned")
]
LoraRank = Annotated[int | None, option("Train a LoRA adapter of rank R.", "R", "8")]
Full = Annotated[bool | None, flag("full", "Train all weights instead of a LoRA adapter.")]
Frozen = Annotated[
    str | None,
    option(
        "Keep frozen weights in this format.",
        "auto|fp32|bf16|fp16|int8|int4",
        "as stored, or the widest that fits",
    ),
]
Recompute = Annotated[
    bool | None,
    flag("recompute", "Always use activation checkpointing: less memory, slower steps."),
]
Compute = Annotated[
    str | None,
    option("Compute in this precision; auto uses bf16 where supported.", "auto|fp32", "auto"),
]
Staleness = Annotated[
    str | None,
    option(
        "Let gradients lag one step, so that the pipeline never drains: auto, 0 or 1.",
        "STEPS",
        "auto; 0 with --codec fp32",
    ),
]
Codec = Annotated[
    str | None,
    option("Send tensors in this codec; fp32 is lossless.", "adaptive|fp32|bf16|int8", "adaptive"),
]
Carrier = Annotated[
    str | None, option("Send tensors over this transport.", "auto|grpc|udp", "auto")
]

# How to load a model for generating.
ServingCodec = Annotated[
    str, option("Send tensors in this codec; only fp32 is exact.", "fp32|bf16|int8|adaptive")
]
ServingFrozen = Annotated[
    str, option("Keep the weights in this format.", "auto|fp32|bf16|fp16|int8|int4")
]
CacheTokens = Annotated[
    int | None, option("Size the KV cache for N tokens, over all requests.", "N", "4,096")
]


def select(flags: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the flags among `names` that were given."""
    return {name: flags[name] for name in names if flags.get(name) is not None}


def open_cluster(
    flags: Mapping[str, Any], nodes: int | None, say: Callable[[str], None]
) -> client.Cluster:
    """Connect to the cluster that the flags name, or else start a local one of that many nodes."""
    from hecopipe.client.training import LOCAL_STAGES

    local = select(flags, ("device", "threads", "scenario"))
    if not (flags["scheduler"] or flags["cluster"]):
        say(f"starting {nodes or LOCAL_STAGES} nodes here")
        return client.local(nodes or LOCAL_STAGES, model=flags["model"], **local)
    for name in local:
        remote = "--cluster" if flags["cluster"] else "--scheduler"
        raise InputError(f"--{name} is for a local run, and does not go with {remote}")
    given = {name: flags[name] for name in ("certs", "insecure", "state")}
    return client.connect(flags["scheduler"], **given, paired=bool(flags["cluster"]))


def merge_config(flags: Mapping[str, Any], path: Path | None) -> dict[str, Any]:
    """Return the options in a TOML file, overridden by the flags that were given."""
    from hecopipe.client.options import overlay
    from hecopipe.client.toml import read_toml

    options = read_toml(path) if path else {}
    for name in options.keys() - flags.keys():
        raise InputError(f"{path}: there is no option {name!r}; see `hecopipe train --help`")
    return overlay(options, select(flags, flags))


def parse_size(text: str, flag: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ") if match else 0
    if not (match and 1000 <= (count := int(float(match[1]) * unit)) < 2**62):
        raise InputError(f"{flag} {text!r} is not a size: write 4GB, 512MB or 3.5GiB")
    return count
