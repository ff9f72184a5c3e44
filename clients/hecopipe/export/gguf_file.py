"""Writing a model as a GGUF file, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, LlamaFileType
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hecopipe.core.errors import InputError
from hecopipe.export.vocabulary import Vocabulary, not_covered
from hecopipe.storage.arrays import FLOAT_BYTES, Floats, read_floats
from hecopipe.storage.weight_files import StoredTensor, stored_tensors

FAMILIES = {
    "gpt2": MODEL_ARCH.GPT2,
    "llama": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "smollm3": MODEL_ARCH.SMOLLM3,
}
# llama.cpp rotates neighbouring channels in these, where transformers pairs the two halves.
_INTERLEAVED = "llama", "smollm3"
_BUFFERS = ".attn.bias", ".attn.masked_bias", ".inv_freq"
_GPT2_TRANSPOSED = ".c_attn.weight", ".c_proj.weight", ".c_fc.weight"


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    read: Callable[[], Floats]


def check_covered(config: PreTrainedConfig) -> None:
    if (family := config.model_type) not in FAMILIES:
        raise not_covered(f"the family {family!r} (only {', '.join(FAMILIES)} are)")
    rope = getattr(config, "rope_parameters", None) or {}
    is_gpt2, blocks = family == "gpt2", range(config.num_hidden_layers)
    usual_no_rope = [int((block + 1) % 4 > 0) for block in blocks]
    unusual = {
        "rotary scaling": rope.get("rope_type", "default") not in ("default", "llama3"),
        "a sliding window": bool(getattr(config, "use_sliding_window", False)),
        "its activation": (config.activation_function if is_gpt2 else config.hidden_act)
        not in (("gelu_new", "gelu_pytorch_tanh") if is_gpt2 else ("silu",)),
        "its attention's scale": is_gpt2
        and (config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights),
        "its layers without rotation": family == "smollm3"
        and config.no_rope_layers != usual_no_rope,
    }
    for what in filter(unusual.get, unusual):
        raise not_covered(f"a model of the family {family!r} with {what}")


def write_gguf(
    folder: Path, config: PreTrainedConfig, vocabulary: Vocabulary, name: str, kind: str, out: Path
) -> None:
    """Write the matrices as the GGML type `kind`, or as they are stored if that is empty."""
    tensors = list(_tensors(folder, config, kind))
    architecture = gguf.MODEL_ARCH_NAMES[FAMILIES[config.model_type]]
    with closing(gguf.GGUFWriter(out, architecture)) as writer:
        writer.add_name(name)
        main = next(each.kind.name for each in tensors if each.name == "blk.0.ffn_up.weight")
        writer.add_file_type(LlamaFileType["ALL_F32" if main == "F32" else f"MOSTLY_{main}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, config)
        vocabulary.add_to(writer)
        for each in tensors:
            in_bytes = gguf.quant_shape_to_byte_shape(each.shape, each.kind)
            size = int(np.prod(in_bytes))
            writer.add_tensor_info(each.name, in_bytes, np.dtype(np.uint8), size, each.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for each in tensors:
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(each.read()), each.kind))


def _add_settings(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(_rope_base(config))
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))


def _tensors(folder: Path, config: PreTrainedConfig, wanted: str) -> Iterator[_Tensor]:
    family, f32 = config.model_type, GGMLQuantizationType.F32
    names = gguf.get_tensor_name_map(FAMILIES[family], config.num_hidden_layers)
    for stored in stored_tensors(folder):
        is_alias = stored.name == "lm_head.weight" and config.tie_word_embeddings
        if is_alias or stored.name.endswith(_BUFFERS):
            continue
        name = names.get_name(stored.name, try_suffixes=(".weight", ".bias"))
        if stored.dtype not in FLOAT_BYTES:
            raise InputError("the model's weights are quantized already: export one in floats")
        if name is None:
            raise not_covered(f"the model's tensor {stored.name[:100]}")
        is_transposed = family == "gpt2" and stored.name.endswith(_GPT2_TRANSPOSED)
        shape = tuple(stored.shape[::-1] if is_transposed else stored.shape)
        kind = GGMLQuantizationType[wanted.upper() or stored.dtype]
        if len(shape) == 1 or name.startswith("position_embd"):
            kind = f32
        elif shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = GGMLQuantizationType.F16
        is_rotated = family in _INTERLEAVED and name.split(".")[-2] in ("attn_q", "attn_k")
        head_size = _head_size(config) if is_rotated else 0
        yield _Tensor(name, shape, kind, partial(_read, stored, is_transposed, head_size))
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "llama3":
        yield _Tensor(
            "rope_freqs.weight", (_head_size(config) // 2,), f32, partial(_rope_factors, config)
        )


def _read(stored: StoredTensor, is_transposed: bool, head_size: int) -> Floats:
    values = read_floats(stored).reshape(stored.shape)
    if head_size:
        halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    return values.T if is_transposed else values


def _rope_factors(config: PreTrainedConfig) -> Floats:
    """Return by how much Llama 3's scaling slows each rotary frequency."""
    scaled: Any = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
    plain = _rope_base(config) ** (-np.arange(len(scaled)) / len(scaled))
    return np.asarray(plain / scaled, np.float32)


def _rope_base(config: Any) -> float:
    return float(config.rope_parameters["rope_theta"])


def _head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
