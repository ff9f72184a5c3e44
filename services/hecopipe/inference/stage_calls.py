"""Running one stage of a served model on a caller's array, forward or backward."""

from __future__ import annotations

import torch

from hecopipe.core.errors import InputError
from hecopipe.model.config import context_length
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.decoding import Array, Call, check_array_bytes
from hecopipe.schema.plan import Segment


def run_call(executor: StageExecutor, segment: Segment, call: Call) -> Array:
    """Run a forward or backward pass. Backward repeats the forward, so no state is kept."""
    model, inputs = executor.cut, _checked(executor, segment, call.inputs)
    with torch.set_grad_enabled(call.gradient is not None):
        if segment.embeds:
            inputs = model.hidden(inputs, 0, 0)
        inputs.requires_grad_(call.gradient is not None)
        output = model.hidden(inputs, segment.start, segment.end)
        if segment.head:
            output = model.logits(output.flatten(0, 1)).unflatten(0, output.shape[:2])
    if call.gradient is not None:
        shape = tuple(output.shape)
        if (call.gradient.shape, call.gradient.dtype) != (shape, "float32"):
            raise InputError(f"the gradient must be floats of the output's shape, {shape}")
        gradient = torch.from_numpy(call.gradient.values()).to(executor.device)
        (output,) = torch.autograd.grad(output, inputs, gradient)
    return Array.of(output.detach().cpu().numpy())


def _checked(executor: StageExecutor, segment: Segment, array: Array) -> torch.Tensor:
    values, config = torch.from_numpy(array.values()), executor.model.config.get_text_config()
    vocabulary, width = config.vocab_size, config.hidden_size
    if segment.embeds:
        has_ids = array.dtype == "int64" and values.ndim == 2 and values.numel() > 0
        if not (has_ids and 0 <= values.min() <= values.max() < vocabulary):
            raise InputError(f"the first stage takes (rows, tokens) of ids under {vocabulary}")
    elif array.dtype != "float32" or array.shape[2:] != (width,) or not values.numel():
        raise InputError(f"this stage takes floats of (rows, tokens, {width})")
    rows, length = array.shape[:2]
    if length > (context := context_length(config) or length):
        raise InputError(
            f"a row of {length} tokens is longer than the model's context of {context}"
        )
    check_array_bytes(4 * rows * length * (vocabulary if segment.head else width))
    return values.to(executor.device)
