"""Write the checkpoints beside this file, and what bitsandbytes itself makes of them.

It needs that library, which nothing else here does: PYTHONPATH=tests python THIS_FILE
"""

import tempfile
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support.models import write_model

for name, kind, is_nested in (("nf4-nested", "nf4", True), ("fp4", "fp4", False)):
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "tie_word_embeddings": True}
        write_model(folder, "llama", torch.bfloat16, **sizes)
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    model.save_pretrained(out := Path(__file__).with_name(name))
    widened = {
        key: dequantize_4bit(weight.data, weight.quant_state)
        for key, weight in model.named_parameters()
        if hasattr(weight, "quant_state") and ".1." in key
    }
    save_file(widened, out / "expected.safetensors")
