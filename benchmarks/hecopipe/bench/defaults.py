"""Measure how well a FAQ is learned with the default options."""

from __future__ import annotations

import csv
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe.bench.faqs import made_up_faq
from hecopipe.bench.runs import print_header, print_row, run_training


def main(
    faqs: Annotated[list[str], typer.Argument(help="A CSV file, or a number of made-up rows")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    keep: Annotated[Path | None, typer.Option(help="Keep the runs in this folder")] = None,
) -> None:
    """Train on each FAQ with no options, then ask the export every question in transformers."""
    print_header("FAQ", "Rows", "Steps", "Answered exactly, and stopped")
    with tempfile.TemporaryDirectory() as scratch:
        for faq in faqs:
            data = Path(scratch, f"{faq}.csv") if faq.isdigit() else Path(faq)
            if faq.isdigit():
                with data.open("w", newline="") as file:
                    csv.writer(file).writerows([("question", "answer"), *made_up_faq(int(faq))])
            with data.open(newline="", encoding="utf-8") as file:
                _, *pairs = csv.reader(file)
            out = (keep or Path(scratch)) / f"run-{data.stem}"
            summary = run_training(f"--model={model}", f"--data={data}", out=out)
            right = count_right(out / "model", pairs)
            print_row(faq, len(pairs), summary["steps"], right)
            if (out / "model/preprocessor_config.json").exists():
                print(f"\nShown a red disc, it says: {_describe_disc(out / 'model')}")


def _describe_disc(folder: Path) -> str:
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), fill="red")
    processor: Any = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    parts = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30, do_sample=False)
    return str(processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def count_right(folder: Path, pairs: list[list[str]]) -> int:
    import transformers
    from transformers import AutoConfig, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    architectures: Any = AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, architectures[0]).from_pretrained(folder, dtype="float32")
    right = 0
    for batch in (pairs[start : start + 30] for start in range(0, len(pairs), 30)):
        chats = [[{"role": "user", "content": question}] for question, _ in batch]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        tokens = model.generate(**prompts, max_new_tokens=40, do_sample=False)
        texts = tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :])
        for text, (_, answer) in zip(texts, batch, strict=True):
            # SmolVLM's template puts a space between the prompt and the answer.
            right += text.removeprefix(" ").startswith(answer + tokenizer.eos_token)
    return right


if __name__ == "__main__":
    typer.run(main)
