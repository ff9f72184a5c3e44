"""Choosing a device, and the precision to compute in on it."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations import sdpa_attention

from hecopipe.core.errors import InputError, describe
from hecopipe.schema.spec import TrainSpec


class Choice(NamedTuple):
    device: torch.device
    advice: str = ""  # why a GPU of this machine is not used


def choose_device(wanted: str, gpu: int = 0) -> Choice:
    """Return a device that has passed a trial. `gpu` counts round the machine's CUDA devices."""
    cpu = torch.device("cpu")
    if wanted in ("auto", "cuda") and torch.cuda.is_available():
        device = torch.device("cuda", gpu % torch.cuda.device_count())
    elif wanted in ("auto", "mps") and torch.backends.mps.is_available():
        device = torch.device("mps")
    elif wanted in ("auto", "cpu"):
        return Choice(cpu, _unseen_gpu() if wanted == "auto" else "")
    else:
        is_built = torch.version.cuda if wanted == "cuda" else torch.backends.mps.is_built()
        cause = "finds no GPU" if is_built else f"was built without {wanted.upper()}"
        raise InputError(
            f"--device {wanted}, but torch {torch.__version__} {cause}: use --device cpu"
        )
    if not (problem := try_device(device)):
        return Choice(device)
    advice = f"torch {torch.__version__} lists a GPU but {problem}: install a build for that GPU"
    if wanted != "auto":
        raise InputError(f"{advice}, or use --device cpu")
    return Choice(cpu, advice)


def try_device(device: torch.device) -> str:
    """Return what goes wrong in a small pass on the device. A listed GPU may have no kernels."""
    inputs = torch.linspace(-1, 1, 4 * 16 * 16).sin().view(1, 4, 16, 16)

    def gradient(on: torch.device) -> torch.Tensor:
        values = inputs.to(on, copy=True).requires_grad_()
        mixed = scaled_dot_product_attention(values @ values, values, values, is_causal=True)
        return torch.autograd.grad(mixed.square().sum(), values)[0].cpu()

    try:
        expected, got = gradient(torch.device("cpu")), gradient(device)
    except (RuntimeError, AssertionError) as error:
        return f"cannot compute on it ({describe(error)})"
    return "" if (got - expected).norm() < 0.01 * expected.norm() else "gets wrong results on it"


def set_up_gpu(device: torch.device) -> None:
    """Make the calling thread use a CUDA device, with fp32 as exact and as lean as on a CPU."""
    if device.type != "cuda":
        return
    torch.cuda.set_device(device)
    # TF32 keeps 10 bits, and exact gradient coding needs equal gradients from unlike workers.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # In fp32, grouped queries take a kernel whose memory is quadratic. Repeated keys do not.
    sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on a GPU, so that a timing includes it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def shares_host_memory(device: torch.device) -> bool:
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


def _unseen_gpu() -> str:
    if not any(map(os.path.exists, ("/dev/nvidia0", "/dev/nvhost-gpu", "/etc/nv_tegra_release"))):
        return ""
    if torch.version.cuda:
        return "torch cannot use its GPU: check the driver, and the groups video and render"
    return f"it has a GPU, but torch {torch.__version__} lacks CUDA: install a CUDA build"


def has_bf16(device: torch.device) -> bool:
    """Return whether bf16 is native. Emulated (Jetson Xavier, most laptops), fp32 is faster."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


@dataclass(frozen=True)
class Precision:
    """Returns, when called, the autocast context for forward passes. Weights stay fp32."""

    device: torch.device
    bf16: bool

    @classmethod
    def for_training(cls, device: torch.device, spec: TrainSpec) -> Precision:
        return cls(device, spec.compute == "auto" and spec.codec != "fp32" and has_bf16(device))

    def __call__(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    def __str__(self) -> str:
        return "bf16" if self.bf16 else "fp32"
