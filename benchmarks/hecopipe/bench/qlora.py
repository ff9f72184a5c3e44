"""Compare the held-out loss of `--frozen int4` with that of QLoRA in bitsandbytes' NF4.

Both take the same rows, steps and learning rates. It needs `pip install bitsandbytes`.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hecopipe.bench.runs import IN_FP32, print_header, print_row, run_training
from hecopipe.data.batches import evaluation_batches, split_batch, training_batch
from hecopipe.data.builder import DatasetBuilder
from hecopipe.data.rows import TokenSequence
from hecopipe.model import hub
from hecopipe.model.config import parse_config
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef

_TRAIN_CHARACTERS, _HELD_OUT_CHARACTERS = 200_000, 6_000


def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    steps: int = 24,
    batch_size: int = 4,
    seq_len: int = 64,
) -> None:
    """Train both on TEXT. Each loss is of the 4-bit model with its adapter."""
    spec, whole = TrainSpec(batch_size=batch_size, seq_len=seq_len, lr=1e-3), text.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        train, held_out = Path(scratch, "train.txt"), Path(scratch, "held-out.txt")
        train.write_text(whole[:_TRAIN_CHARACTERS])
        held_out.write_text(whole[-_HELD_OUT_CHARACTERS:])
        summary = run_training(
            f"--model={model}", f"--data={train}", f"--eval-data={held_out}", f"--steps={steps}",
            f"--batch-size={batch_size}", f"--seq-len={seq_len}", f"--lr={spec.lr}",
            "--frozen=int4", "--stages=1", IN_FP32,
        )  # fmt: skip
        print_header("Held-out loss", "Before", "After")
        print_row(
            "`--frozen int4`", *(f"{summary[key]:.4f}" for key in ("eval_loss_before", "eval_loss"))
        )
        folder = hub.download(model, weights=True)
        config = parse_config((folder / "config.json").read_text())
        builder = DatasetBuilder(folder, config, model, spec, Path(scratch, "tokens"))
        rows, unseen = (builder.read(path, FileRef.of(path)).rows for path in (train, held_out))
        qlora = _load(folder, spec)
        trained = [each for each in qlora.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, weight_decay=spec.weight_decay)

        @torch.no_grad()
        def held_out_loss() -> str:
            batches = evaluation_batches(unseen, 4 * batch_size)
            losses = torch.cat([_losses(qlora, batch) for batch in batches])
            return f"{losses.mean():.4f}"

        before = held_out_loss()
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = learning_rate(step, steps, spec.peak_lr, None)
            _losses(qlora, training_batch(rows, batch_size, spec.seed, step)).mean().backward()
            torch.nn.utils.clip_grad_norm_(trained, spec.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        print_row("QLoRA, NF4", before, held_out_loss())


def _load(folder: Path, spec: TrainSpec) -> Any:
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=nf4
    )
    torch.manual_seed(spec.seed)
    settings = LoraConfig(r=spec.rank, lora_alpha=2 * spec.rank, target_modules="all-linear")
    return get_peft_model(base, settings).train()


def _losses(model: Any, rows: list[TokenSequence]) -> torch.Tensor:
    """Return each target's loss."""
    (batch,) = split_batch(rows, 1)
    inputs, targets = (
        torch.tensor(each, device=model.device) for each in (batch.inputs, batch.targets)
    )
    logits = model(input_ids=inputs.view(batch.rows, -1), use_cache=False).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(
        logits[targets >= 0], targets[targets >= 0], reduction="none"
    )


if __name__ == "__main__":
    typer.run(main)
