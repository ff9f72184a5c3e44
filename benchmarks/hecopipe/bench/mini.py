"""Write mini, the benchmark model: a GPT-2 with 4 blocks of width 256 and random weights.

It does so little arithmetic per activation that a laptop's processor feeds a link as hard as an
edge GPU does with a real model, so it can be measured at real Wi-Fi rates.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import typer

SEQ_LEN = 128
VOCABULARY = 257
_END = "<|endoftext|>"


def byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _END]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_END, eos_token=_END, model_max_length=SEQ_LEN
    )


def write_mini(folder: Path, blocks: int = 4, width: int = 256) -> None:
    """Write the mini model and its byte tokenizer to FOLDER."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    byte_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    end = VOCABULARY - 1
    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=SEQ_LEN, n_embd=width, n_layer=blocks, n_head=4,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=end, eos_token_id=end,
    )  # fmt: skip
    GPT2LMHeadModel(config).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(write_mini)
