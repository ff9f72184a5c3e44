"""Show what `hecopipe plan --fit` says of models of Qwen3's shapes, with the default options."""

from __future__ import annotations

import json

import typer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.model.library import configure_libraries
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import size

# Width, the MLP's width, blocks, heads, and whether the head is tied.
_SHAPES = {
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12_288, 36, 32, False),
    "14B": (5120, 17_408, 40, 40, False),
    "32B": (5120, 25_600, 64, 64, False),
}


def main(gigabytes: float = 5.0) -> None:
    """Each device has GIGABYTES for the job. The default stands for an 8 GB Orin Nano."""
    from hecopipe.scheduler.placement.sizing import what_fits

    print_header("Model", "One device", "Two", "Four", "Eight")
    for name, (width, inner, blocks, heads, is_tied) in _SHAPES.items():
        config = {
            "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": 151_936, "head_dim": 128,
            "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks,
            "num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": is_tied,
        }  # fmt: skip
        fits = what_fits(name, json.dumps(config), TrainSpec(), int(gigabytes * 1e9))
        print_row(
            name, *(f"`{f.frozen}`, {size(f.need_bytes)}" if f.frozen else "no" for f in fits)
        )


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)
