"""A plain single-process transformers loop: what every lossless pipeline must equal."""

import re
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from hecopipe.data.rows import PackedRows
from hecopipe.model.lora import initial_lora_a
from hecopipe.pipeline.learning_rate import learning_rate
from support.models import load


def rows_of(model, text_file):
    tokens = AutoTokenizer.from_pretrained(model).encode(text_file.read_text())
    return PackedRows(np.array(tokens, np.uint32), 16)


def batch_loss(model, rows, padding_side="right"):
    """transformers' own loss, with a mask, on rows of (inputs, targets)."""
    length = max(len(inputs) for inputs, _ in rows)

    def padded(values, filler):
        padding = [filler] * (length - len(values))
        return [*values, *padding] if padding_side == "right" else [*padding, *values]

    tokens = torch.tensor([padded(inputs, 7) for inputs, _ in rows])
    mask = torch.tensor([padded([1] * len(inputs), 0) for inputs, _ in rows])
    targets = torch.tensor([padded(targets, -1) for _, targets in rows])
    positions = (
        {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if padding_side == "left" else {}
    )
    logits = model(input_ids=tokens, attention_mask=mask, **positions).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1)


def balancing_loss(model, rows):
    """transformers' own, for each block and row apart, and weighted by the rows' targets."""
    config, total, counts = model.config.get_text_config(), 0, 0
    if not getattr(config, "router_aux_loss_coef", 0):
        return 0
    for inputs, targets in rows:
        found = model(input_ids=torch.tensor([inputs]), output_router_logits=True).router_logits
        losses = [
            load_balancing_loss_func((each,), each.shape[-1], config.num_experts_per_tok)
            for each in found
        ]
        count = sum(target >= 0 for target in targets)
        total, counts = total + count * sum(losses) / len(losses), counts + count
    return config.router_aux_loss_coef * total / counts


def train_reference(folder, spec, batches):
    """The losses, and the model with any adapter merged."""
    model = load(folder)
    if not spec.full:
        model = _with_lora(model, spec)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": spec.weight_decay},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
    )
    losses, lagging = [], _Lagging(trained, optimizer) if spec.staleness == "1" else None
    for step, rows in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, len(batches), spec.peak_lr, spec.warmup_steps)
        with lagging.weights() if lagging else nullcontext():
            loss = batch_loss(model, rows)
            (loss + balancing_loss(model, rows)).backward()
        torch.nn.utils.clip_grad_norm_(trained, spec.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model if spec.full else model.merge_and_unload()


class _Lagging:
    """Each step computes on the weights of two updates ago, moved on by AdamW's last direction."""

    def __init__(self, trained, optimizer):
        self._trained, self._optimizer = trained, optimizer
        self._predicted = [each.data.clone() for each in trained]

    @contextmanager
    def weights(self):
        real, lr = [each.data for each in self._trained], self._optimizer.param_groups[0]["lr"]
        for parameter, predicted in zip(self._trained, self._predicted, strict=True):
            parameter.data = predicted
        yield
        for parameter, data in zip(self._trained, real, strict=True):
            parameter.data = data
        self._predicted = [each.data - lr * self._direction(each) for each in self._trained]

    def _direction(self, parameter):
        if not (state := self._optimizer.state.get(parameter)):
            return 0
        mean = state["exp_avg"] / (1 - 0.9 ** state["step"])
        return mean / ((state["exp_avg_sq"] / (1 - 0.999 ** state["step"])).sqrt() + 1e-8)


def _with_lora(model, spec):
    linear = r"c_attn|c_fc|_proj|fc\d|fc_in|fc_out|dense\w*|_value|expert_gate"
    in_blocks = re.compile(rf"(?!.*vision).*\.(h|layers)\.\d+\..*({linear}|in_proj_\w+)")
    stacks = [
        name for name, each in model.named_parameters() if ".experts." in name and each.ndim == 3
    ]
    targets = list(filter(in_blocks.fullmatch, dict(model.named_modules())))
    settings = LoraConfig(
        r=spec.rank,
        lora_alpha=2 * spec.rank,
        target_modules=targets,
        target_parameters=stacks or None,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = get_peft_model(model, settings).eval()
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            path = name.removeprefix("base_model.model.").partition(".lora_A.")[0]
            parameter.data = initial_lora_a(path, parameter.shape, spec.seed)
    return model
