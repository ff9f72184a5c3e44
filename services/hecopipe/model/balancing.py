"""The loss that keeps a mixture's experts evenly loaded, as in the Switch Transformer.

It is taken for each block and row apart, as DeepSeek-V3 does. transformers pools all blocks and
rows, which would make every stage wait for the others, and the result depend on the microbatches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig


def balancing_weight(config: PreTrainedConfig) -> float:
    return float(getattr(config.get_text_config(), "router_aux_loss_coef", None) or 0)


class Balancing:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        recorder = (getattr(model.get_decoder(), "_can_record_outputs", None) or {}).get(
            "router_logits"
        )
        kind, layer = getattr(recorder, "target_class", ()), getattr(recorder, "layer_name", None)
        self._routers = [
            module
            for path, module in (model.named_modules() if balancing_weight(config) else ())
            if isinstance(module, kind or ()) and (layer or "") in path
        ]
        self._output, self._chosen = getattr(recorder, "index", 0), 0
        if self._routers:
            self._chosen = config.num_experts_per_tok
        # The stubs of other stages' blocks count too, so this is the mean over the whole model.
        self._weight = balancing_weight(config) / max(1, len(self._routers))

    @contextmanager
    def recording(self) -> Iterator[list[torch.Tensor]]:
        """Yield a list that gets the logits of each router that runs."""
        found: list[torch.Tensor] = []

        def record(_: object, __: object, output: Any) -> None:
            found.append(output[self._output] if isinstance(output, tuple) else output)

        with ExitStack() as stack:
            for router in self._routers:
                stack.enter_context(router.register_forward_hook(record))
            yield found

    def loss(
        self, logits: Sequence[torch.Tensor], lengths: Sequence[int], weights: Sequence[float]
    ) -> torch.Tensor:
        """Return the weighted sum of the rows' losses, over the first `lengths` of their tokens."""
        experts = logits[0].shape[-1]
        shares = torch.stack(list(logits)).float().softmax(-1)
        shares = shares.view(len(logits), len(lengths), -1, experts)
        counts = shares.new_tensor(lengths).clamp_min(1).view(-1, 1, 1)
        places = torch.arange(shares.shape[2], device=shares.device).unsqueeze(1)
        token_weights = (places < counts) / counts
        is_chosen = torch.zeros_like(shares).scatter_(-1, shares.topk(self._chosen).indices, 1.0)
        by_row = ((is_chosen * token_weights).sum(2) * (shares * token_weights).sum(2)).sum((0, 2))
        return (by_row * shares.new_tensor(weights)).sum() * experts * self._weight
