"""A node proves its GPU before it takes it."""

import pytest
import torch

from hecopipe.core.errors import InputError, describe
from hecopipe.model import device as devices


def test_a_working_device_passes_its_trial(device):
    assert devices.try_device(device) == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU here works")
def test_a_listed_gpu_that_cannot_compute_is_left_out_or_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device, advice = devices.choose_device("auto")
    assert device.type == "cpu"
    assert "lists a GPU but cannot compute on it" in advice
    with pytest.raises(InputError, match=r"cannot compute on it .* --device cpu"):
        devices.choose_device("cuda")


def test_a_jetsons_way_of_running_out_of_memory_is_understood():
    error = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
    assert describe(error).startswith("out of memory")
