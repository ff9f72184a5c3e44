"""The `hecopipe train` command."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import flag, merge_config, option
from hecopipe.cli.outcome import interruptible, print_summary
from hecopipe.rpc.address import Address

if TYPE_CHECKING:
    from hecopipe.client.following import Observer


def train(
    context: typer.Context,
    model: Annotated[
        str | None,
        option("Fine-tune this Hugging Face model or folder, or go on from this run.", "NAME|DIR"),
    ] = None,
    data: Annotated[
        Path | None,
        option(
            "Train on text, JSON, CSV, Parquet, a workbook, images, a folder or hf:NAME.", "PATH"
        ),
    ] = None,
    out: Annotated[Path | None, option("Write the results to this folder.", "DIR")] = None,
    eval_data: Annotated[
        Path | None,
        option("Measure the held-out loss on this data.", "PATH", "a share of a large --data"),
    ] = None,
    eval_every: Annotated[
        int | None,
        option("Measure the held-out loss every N steps.", "N", "up to ten times if rows repeat"),
    ] = None,
    keep_last: Annotated[
        bool | None,
        flag("keep-last", "Export the last weights, even if the held-out loss was lower before."),
    ] = None,
    steps: Annotated[int | None, option("Train for N optimizer steps.", "N")] = None,
    epochs: Annotated[
        float | None, option("Train for E passes over the data.", "E", "1; 16+ up to 1,000 rows")
    ] = None,
    batch_size: Annotated[
        int | None,
        option("Train on N sequences per step.", "N", "8, rounded up to a multiple of --workers"),
    ] = None,
    microbatches: shared.Microbatches = None,
    seq_len: shared.SeqLen = None,
    text_column: shared.TextColumn = None,
    prompt_column: shared.PromptColumn = None,
    completion_column: shared.CompletionColumn = None,
    messages_column: shared.MessagesColumn = None,
    data_format: shared.DataFormat = None,
    encoding: shared.Encoding = None,
    raw: shared.Raw = None,
    lr: Annotated[
        float | None,
        option(
            "Set the peak learning rate.",
            "X",
            "5e-4; 5e-5 with --full; 3e-4 for images; up to 4 times that for a small file",
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None, option("Warm up the learning rate for N steps.", "N", "a tenth, at most 100")
    ] = None,
    momentum: Annotated[
        float | None, option("Set AdamW's beta1.", "X", "0.9; 0.6 with a pgc scheme")
    ] = None,
    weight_decay: Annotated[
        float | None, option("Set AdamW's weight decay; biases and norms are exempt.", "X", "0.01")
    ] = None,
    clip_norm: Annotated[
        float | None, option("Clip the global gradient norm to X; 0 disables clipping.", "X", "1")
    ] = None,
    seed: Annotated[
        int | None, option("Seed the data order and LoRA's initial weights.", "N", "0")
    ] = None,
    lora_rank: shared.LoraRank = None,
    lora_dropout: Annotated[float | None, option("Set LoRA's dropout rate.", "P", "0")] = None,
    full: shared.Full = None,
    frozen: shared.Frozen = None,
    recompute: shared.Recompute = None,
    pipeline: Annotated[
        bool | None, flag("pipeline", "Split the model over all of a cluster's nodes.")
    ] = None,
    stages: Annotated[
        int | None, option("Split the model over N nodes.", "N", "4; on a cluster, the fastest way")
    ] = None,
    split: shared.Split = None,
    workers: Annotated[
        int | None,
        option(
            "Split the data over N replicas of the model: nodes, or with --stages pipelines.", "N"
        ),
    ] = None,
    local_steps: shared.LocalSteps = None,
    stragglers: Annotated[
        int | None, option("Finish each step without waiting for the S slowest workers.", "S", "1")
    ] = None,
    scheme: Annotated[
        str | None,
        option(
            "Combine the workers' gradients by this coding scheme: pgc-fresh, pgc-fr, pgc-cr, "
            "gc-fr, gc-cr, is-gc, is-sgd or dgd.",
            "NAME",
            "pgc-fresh",
        ),
    ] = None,
    copies: Annotated[
        int | None, option("Give each worker C data partitions, with --scheme is-gc.", "C", "2")
    ] = None,
    image_size: Annotated[
        int | None, option("Resize a classifier's images to N by N pixels.", "N", "the model's")
    ] = None,
    staleness: shared.Staleness = None,
    codec: shared.Codec = None,
    tolerance: Annotated[
        float | None,
        option("Let compression add this much held-out loss; more is faster.", "NATS", "0.02"),
    ] = None,
    activation_bits: Annotated[
        float | None, option("Send activations at a fixed precision of X bits.", "X", "adaptive")
    ] = None,
    gradient_bits: Annotated[
        float | None, option("Send gradients at a fixed precision of X bits.", "X", "adaptive")
    ] = None,
    compute: shared.Compute = None,
    carrier: shared.Carrier = None,
    checkpoint_seconds: Annotated[
        float | None,
        option(
            "Checkpoint so that a restart loses at most S seconds of training; 0 disables "
            "periodic checkpoints.",
            "S",
            "60",
        ),
    ] = None,
    replica_seconds: Annotated[
        float | None,
        option(
            "Back up checkpoints so that losing a device loses at most S seconds of training; "
            "0 disables periodic backups.",
            "S",
            "600",
        ),
    ] = None,
    wait_seconds: Annotated[
        float | None,
        option("Fail after waiting S seconds for nodes or the network.", "S", "no limit"),
    ] = None,
    scenario: shared.Scenario = None,
    cluster: shared.OnCluster = None,
    state: shared.DeviceState = None,
    scheduler: shared.OptionalScheduler = None,
    certs: shared.Certs = None,
    insecure: Annotated[bool | None, shared.INSECURE] = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
    containers: Annotated[
        str | None, option("Run each local service in a container of this Docker image.", "IMAGE")
    ] = None,
    samples: Annotated[
        int | None, option("Print the trained model's answers to N of its prompts.", "N", "3")
    ] = None,
    dashboard: Annotated[
        bool | None, flag("dashboard", "Serve a live page about the run, and print its address.")
    ] = None,
    overwrite: Annotated[bool | None, flag("overwrite", "Replace the run in --out.")] = None,
    resume: Annotated[
        bool | None, flag("resume", "Continue the run in --out. More --steps lengthen it.")
    ] = None,
    detach: Annotated[
        bool | None, flag("detach", "Print the job's id and exit; `hecopipe attach` follows it.")
    ] = None,
    config: Annotated[
        Path | None, option("Read these options from a TOML file; flags override it.", "FILE.toml")
    ] = None,
) -> None:
    """Fine-tune a model on text or images. A new run needs --model, --data and --out."""
    from hecopipe.cli.progress import ProgressDisplay
    from hecopipe.client.runs import run

    flags = {name: value for name, value in context.params.items() if name != "config"}
    options = merge_config(flags, config)
    is_remote = options.get("scheduler") or options.get("cluster")
    hint = "`hecopipe jobs` lists it" if is_remote else "--resume goes on with it"
    with interruptible(f"if the job had begun, {hint}"):
        outcome = run(options, lambda unit: closing(ProgressDisplay(unit)), _dashboard)
    if isinstance(outcome, str):
        print(outcome)
    else:
        print_summary(outcome, Path(options["out"]).expanduser())


@contextmanager
def _dashboard(observer: Observer, scheduler: Address) -> Iterator[None]:
    from hecopipe.dashboard.server import Dashboard

    # The path is secret, since loopback is open to the machine's other users.
    page = Dashboard(scheduler, Address("127.0.0.1", 0), secret=secrets.token_urlsafe(12))
    with closing(page):
        observer.say(f"dashboard at {page.url}")
        yield
