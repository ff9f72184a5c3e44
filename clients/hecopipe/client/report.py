"""Writing report.html, a run's plots and findings in one file that works offline."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from hecopipe.client.plots import Timeline, loss_svg, timeline_svg
from hecopipe.client.run_folder import loss_name_of, unit_of
from hecopipe.emulator.rate import Rate
from hecopipe.schema.bottleneck import Load, describe_bottleneck
from hecopipe.schema.spec import TrainSpec

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff; overflow-wrap: anywhere }
svg { width: 100%; height: auto }
table { border-collapse: collapse }
th, td { text-align: left; padding: .2em 1.2em .2em 0; border-bottom: 1px solid #ddd }
"""


def write_report(out: Path, summary: Mapping[str, Any], rate: Rate | None) -> None:
    metrics: list[dict[str, Any]] = []
    with (out / "metrics.jsonl").open() as file:
        for line in map(json.loads, file):
            # A scheduler that was restored from a copy has lost some of the run's time.
            while metrics and metrics[-1]["seconds"] > line["seconds"]:
                metrics.pop()
            metrics.append(line)
    held_out = [(each["seconds"], each["loss"]) for each in summary["evaluations"]]
    training = [(line["seconds"], line["loss"]) for line in metrics]
    title = escape(f"HeCoPipe run: {summary['model']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f"<p>{escape(_outcome(summary))}</p>",
        f"<h2>What set the pace</h2><p>{escape(_bottleneck(summary))}</p>",
        "<h2>Loss</h2>",
        loss_svg({loss_name_of(summary): held_out}, training),
        "<h2>Speed and links</h2>",
        timeline_svg({"this run": Timeline.of_metrics(metrics)}, rate, unit_of(summary)),
    ]
    if "workers" in summary:
        columns = "Node", "Partitions", "Gradients", "Not waited for", "Computing"
        parts += ["<h2>Workers</h2>", _table(columns, map(_worker_row, summary["workers"]))]
    else:
        stages = map(_stage_row, summary["stages"])
        parts += ["<h2>Stages</h2>", _table(("Node", "Layers", "Weights", "Computing"), stages)]
    if summary["links"]:
        header = "Link", "Carrier", "Round trip", "Loss", "Delivered", "Repair"
        parts += ["<h2>Links</h2>", _table(header, map(_link_row, summary["links"]))]
    (out / "report.html").write_text("\n".join(parts), encoding="utf-8", errors="replace")


def _bottleneck(summary: Mapping[str, Any]) -> str:
    busy = {
        each["node"]: each["busy_share"] for each in summary.get("workers") or summary["stages"]
    }
    queue = summary["queue_messages_mean"], summary["queue_depth_mean"]
    spec = TrainSpec.model_construct(**summary["spec"])
    return describe_bottleneck(spec, Load(busy, len(summary["links"]), *queue))


def _outcome(summary: Mapping[str, Any]) -> str:
    text = (
        f"{loss_name_of(summary).capitalize()} went from {summary['evaluations'][0]['loss']:.4f} "
        f"to {summary['eval_loss']:.4f} "
        f"nats in {summary['steps']:,} steps, "
        f"at {summary['tokens_per_s']:,.0f} {unit_of(summary)}/s."
    )
    if accuracy := summary["evaluations"][-1].get("accuracy"):
        text += f" {accuracy:.1%} of those images are classified correctly."
    if summary.get("staleness_max"):
        text += f" No gradient was more than {summary['staleness_max']} steps old."
    if summary["damage"]:
        text += f" Compression cost an estimated {summary['damage']:.3f} nats."
    return text


def _worker_row(worker: Mapping[str, Any]) -> Sequence[str]:
    node = worker["node"]
    if replica := worker.get("replica"):
        node += f": {worker['layers']}, in {'+'.join(replica)}"
    return (
        node,
        ", ".join(map(str, worker["partitions"])) or ("any" if replica else "none: it was lost"),
        f"{worker['gradients']:,}",
        f"in {worker['straggled_steps']:,} steps",
        f"{worker['busy_share']:.0%} of the time",
    )


def _stage_row(stage: Mapping[str, Any]) -> Sequence[str]:
    weights, busy = (
        f"{stage['weight_bytes'] / 1e6:,.0f} MB",
        f"{stage['busy_share']:.0%} of the time",
    )
    if waited := round(stage.get("link_wait_share", 0), 2):
        busy += f"; waited {waited:.0%} for a link"
    return stage["node"], stage["layers"], weights, busy


def _link_row(link: Mapping[str, Any]) -> Sequence[str]:
    sizes = (f"{link[name] / 1e6:,.1f} MB" for name in ("delivered_bytes", "repair_bytes"))
    name = f"{link['sender']} > {link['peer']}"
    return name, link["carrier"], f"{link['rtt_s'] * 1e3:.0f} ms", f"{link['loss']:.1%}", *sizes


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', header)}{''.join(row('td', each) for each in rows)}</table>"
