"""`hecopipe train`."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hecopipe.cli import data_options, where
from hecopipe.cli.options import CertsFolder, flag, merge_config, service_option, unset_option
from hecopipe.cli.outcome import interruptible, print_summary
from hecopipe.rpc.address import Address

if TYPE_CHECKING:
    from hecopipe.client.following import Observer


def train(
    context: typer.Context,
    model: Annotated[
        str | None, unset_option("A Hugging Face name, or a folder.", "NAME|DIR")
    ] = None,
    data: Annotated[
        Path | None,
        unset_option(
            "Text, JSON, CSV, a workbook or Parquet; a folder; hf:NAME; or images.", "PATH"
        ),
    ] = None,
    out: Annotated[Path | None, unset_option("Where the results go.", "DIR")] = None,
    eval_data: Annotated[
        Path | None,
        unset_option("The same, for the held-out loss.", "PATH", "a share of a large --data"),
    ] = None,
    eval_every: Annotated[
        int | None, unset_option("Steps between held-out losses.", "N", "only before and after")
    ] = None,
    steps: Annotated[int | None, unset_option("Optimizer steps.", "N")] = None,
    epochs: Annotated[
        float | None, unset_option("Passes over the data.", "E", "1; many for a small file")
    ] = None,
    batch_size: Annotated[
        int | None,
        unset_option("Rows per optimizer step.", "N", "8, up to a multiple of --workers"),
    ] = None,
    microbatches: Annotated[
        int | None, unset_option("Parts that a batch travels in.", "N", "planned")
    ] = None,
    seq_len: data_options.SeqLen = None,
    text_column: data_options.TextColumn = None,
    prompt_column: data_options.PromptColumn = None,
    completion_column: data_options.CompletionColumn = None,
    messages_column: data_options.MessagesColumn = None,
    data_format: data_options.DataFormat = None,
    encoding: data_options.Encoding = None,
    raw: data_options.Raw = None,
    lr: Annotated[
        float | None,
        unset_option(
            "Peak learning rate.",
            "X",
            "5e-4; 5e-5 with --full; 3e-4 for images; more for a small file",
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None, unset_option("Steps up to the peak.", "N", "a tenth, at most 100")
    ] = None,
    momentum: Annotated[
        float | None, unset_option("AdamW's first beta.", "X", "0.9; 0.6 with a pgc scheme")
    ] = None,
    weight_decay: Annotated[
        float | None, unset_option("AdamW's, on matrices.", "X", "0.01")
    ] = None,
    clip_norm: Annotated[
        float | None, unset_option("Largest gradient norm; 0: any.", "X", "1")
    ] = None,
    seed: Annotated[int | None, unset_option("For data order and LoRA's start.", "N", "0")] = None,
    lora_rank: Annotated[int | None, unset_option("The adapter's rank.", "R", "8")] = None,
    lora_dropout: Annotated[float | None, unset_option("The adapter's dropout.", "P", "0")] = None,
    full: Annotated[bool | None, flag("full", "Train all weights, with no adapter.")] = None,
    frozen: Annotated[
        str | None,
        unset_option(
            "What frozen weights are kept in.", "auto|fp32|bf16|fp16|int8", "as they are stored"
        ),
    ] = None,
    recompute: Annotated[
        bool | None, flag("recompute", "Trade time for memory, even where it is not short.")
    ] = None,
    pipeline: Annotated[
        bool | None, flag("pipeline", "Split the model over all of a cluster's nodes.")
    ] = None,
    stages: Annotated[
        int | None,
        unset_option("Nodes to split the model over.", "N", "4; on a cluster, the fastest way"),
    ] = None,
    split: Annotated[str | None, unset_option("Blocks per stage.", "N,N,...", "planned")] = None,
    workers: Annotated[
        int | None, unset_option("Nodes to split the data over, in place of --stages.", "N")
    ] = None,
    stragglers: Annotated[
        int | None, unset_option("Workers that a step need not wait for.", "S", "1")
    ] = None,
    scheme: Annotated[
        str | None,
        unset_option(
            "How workers share the data: pgc-fresh, pgc-fr, pgc-cr, gc-fr, gc-cr, is-gc, is-sgd "
            "or dgd.",
            "NAME",
            "pgc-fresh",
        ),
    ] = None,
    copies: Annotated[
        int | None, unset_option("Partitions per worker for is-gc.", "C", "2")
    ] = None,
    image_size: Annotated[
        int | None, unset_option("Pixels a side that a classifier sees.", "N", "the model's")
    ] = None,
    codec: Annotated[
        str | None, unset_option("How tensors travel.", "adaptive|fp32|bf16|int8", "adaptive")
    ] = None,
    tolerance: Annotated[
        float | None,
        unset_option("Held-out loss that compression may cost; more is faster.", "NATS", "0.02"),
    ] = None,
    activation_bits: Annotated[
        float | None,
        unset_option("Hold activations at a precision of this many bits.", "X", "adaptive"),
    ] = None,
    gradient_bits: Annotated[
        float | None, unset_option("The same, for gradients.", "X", "adaptive")
    ] = None,
    compute: Annotated[
        str | None, unset_option("auto uses bf16 where the hardware has it.", "auto|fp32", "auto")
    ] = None,
    carrier: Annotated[
        str | None, unset_option("What carries the links.", "auto|grpc|udp", "auto")
    ] = None,
    checkpoint_seconds: Annotated[
        float | None, unset_option("The most work that a restart may cost; 0: any.", "S", "60")
    ] = None,
    replica_seconds: Annotated[
        float | None, unset_option("The most work that a lost device may cost; 0: any.", "S", "600")
    ] = None,
    scenario: where.Scenario = None,
    scheduler: where.Scheduler = None,
    certs: CertsFolder = None,
    insecure: Annotated[
        bool | None, service_option("insecure", "Allow plaintext beyond this machine.")
    ] = None,
    device: where.Device = None,
    threads: where.Threads = None,
    containers: Annotated[
        str | None, unset_option("Put each service of a local run in a Docker container.", "IMAGE")
    ] = None,
    samples: Annotated[
        int | None,
        unset_option("Prompts of the data that the result answers at the end.", "N", "3"),
    ] = None,
    dashboard: Annotated[
        bool | None, flag("dashboard", "Serve a live page about the run, and print its address.")
    ] = None,
    overwrite: Annotated[bool | None, flag("overwrite", "Replace a run in --out.")] = None,
    resume: Annotated[
        bool | None, flag("resume", "Go on with the run in --out, and with its options.")
    ] = None,
    detach: Annotated[
        bool | None, flag("detach", "Print the job's id and leave; see `hecopipe attach`.")
    ] = None,
    config: Annotated[
        Path | None, unset_option("These options in a file; flags win.", "FILE.toml")
    ] = None,
) -> None:
    """Fine-tune a model on text or images. Needs --model, --data and --out."""
    from hecopipe.cli.progress import ProgressDisplay
    from hecopipe.client.runs import run

    flags = {name: value for name, value in context.params.items() if name != "config"}
    options = merge_config(flags, config)
    sequel = "`hecopipe jobs` lists it" if options.get("scheduler") else "--resume goes on with it"
    with interruptible(f"if the job had begun, {sequel}"):
        outcome = run(options, lambda unit: closing(ProgressDisplay(unit)), _dashboard)
    if isinstance(outcome, str):
        print(outcome)
    else:
        print_summary(outcome, Path(options["out"]).expanduser())


@contextmanager
def _dashboard(observer: Observer, scheduler: Address) -> Iterator[None]:
    from hecopipe.dashboard.server import Dashboard

    # Under a secret path, since loopback is open to the machine's other users.
    page = Dashboard(scheduler, Address("127.0.0.1", 0), secret=secrets.token_urlsafe(12))
    with closing(page):
        observer.say(f"dashboard at {page.url}")
        yield
