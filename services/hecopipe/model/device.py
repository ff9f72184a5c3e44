"""Choosing a device, and the precision to compute in on it."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from hecopipe.core.errors import InputError
from hecopipe.schema.spec import TrainSpec


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted == "cuda":
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"--device cuda, but torch {torch.__version__} {cause}: use --device cpu")
    return torch.device("cpu")


def unused_gpu() -> str:
    """Return advice for a CPU node whose machine has a GPU, or an empty string."""
    if not any(map(os.path.exists, ("/dev/nvidia0", "/dev/nvhost-gpu", "/etc/nv_tegra_release"))):
        return ""
    if torch.version.cuda:
        return "torch cannot use its GPU: check the driver, and the groups video and render"
    return f"it has a GPU, but torch {torch.__version__} lacks CUDA: install a CUDA build"


def has_bf16(device: torch.device) -> bool:
    """Return whether bf16 is native. Emulated (Jetson Xavier, most laptops), fp32 is faster."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if not torch.backends.mkldnn.is_available():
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
