"""Prints the tokens and logits of some model folders, in whichever transformers is on the path."""

import json
import sys

import torch
import transformers

TEXT = "Steps:\n\n1. Mix  12 eggs, it's café 世界\n"


def observe(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = tokenizer(TEXT + tokenizer.eos_token, return_tensors="pt")
    seen = {"tokens": inputs["input_ids"][0].tolist(), "inputs": sorted(inputs)}
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": TEXT}]
        found = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        seen["chat"] = found["input_ids"]
    with torch.no_grad():
        logits = model(**inputs).logits[0, :, :2000]
    return seen | {"ends": model.generation_config.eos_token_id, "logits": logits.tolist()}


if __name__ == "__main__":
    print(json.dumps([transformers.__version__, *map(observe, sys.argv[1:])]))
