"""Llama models of published shapes with random weights, for measuring speed and memory."""

from __future__ import annotations

from pathlib import Path

from hecopipe.bench import mini

# Vocabulary, width, the MLP's width, blocks, heads, and key-value heads.
SHAPES = {
    "135m": (49_152, 576, 1536, 30, 9, 3),  # SmolLM2
    "1b": (32_000, 2048, 5632, 22, 32, 4),  # TinyLlama
    "7b": (32_000, 4096, 14_336, 32, 32, 8),  # Mistral
}


def write_random_llama(folder: Path, name: str) -> None:
    """Write a model in bf16, with a shard for each block, so that it is never all in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    from hecopipe.model.structure import skeleton
    from hecopipe.storage.weight_files import shard_name, write_index

    vocabulary, width, inner, blocks, heads, key_heads = SHAPES[name]
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=width, intermediate_size=inner, num_hidden_layers=blocks,
        num_attention_heads=heads, num_key_value_heads=key_heads, dtype="bfloat16",
    )  # fmt: skip
    config.save_pretrained(folder)
    shapes = {key: each.shape for key, each in skeleton(config).state_dict().items()}
    # Each matrix is another stretch of one pool, since drawing billions of values takes minutes.
    pool = (
        torch.randn(max(map(torch.Size.numel, shapes.values())) + len(shapes)).mul_(0.02).bfloat16()
    )
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(blocks + 1)]
    for start, (key, shape) in enumerate(shapes.items()):
        shard = shards[int(key.split(".")[2]) if ".layers." in key else blocks]
        values = pool[start : start + shape.numel()] if len(shape) > 1 else pool.new_ones(shape)
        shard[key] = values.view(shape)
    for number, shard in enumerate(shards, 1):
        own = {key: each.clone() for key, each in shard.items()}
        save_file(own, folder / shard_name(number, len(shards)), {"format": "pt"})
    write_index(folder)
    mini.byte_tokenizer().save_pretrained(folder)
