"""Writing trained tensors and their optimizer state to a checkpoint, and reading them back."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hecopipe.checkpoint.manifest import FORMAT_VERSION, Name, Part
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, RetryableError, describe
from hecopipe.storage.files import FileRef, replacing

_MAX_COPY_SHARE = 0.25  # of the free memory


def parameter_of(key: str) -> str:
    """Return the parameter's name in a key, which is `name`, or `name/what` for optimizer state."""
    return key.partition("/")[0]


class Snapshot:
    """The training state between two steps, for another thread to write. If a copy would not fit,
    it borrows the tensors, and the optimizer must not step again until `is_free` is set."""

    def __init__(
        self,
        checkpoint: str,
        tensors: Mapping[str, torch.Tensor],
        layer_of: Callable[[str], str],
        *,
        may_copy: bool = True,
    ) -> None:
        self.checkpoint, self.is_free = checkpoint, threading.Event()
        size = sum(tensor.nbytes for tensor in tensors.values())
        copies = may_copy and size < _MAX_COPY_SHARE * machine.free_memory_bytes()
        copies |= any(each.is_mps for each in tensors.values())  # it is not safe on two threads
        self._layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kept = tensor.detach().to("cpu", copy=True) if copies else tensor.detach()
            self._layers[layer_of(parameter_of(key))][key] = kept
        if copies:
            self.is_free.set()

    def write(self, store: CheckpointStore) -> tuple[Part, ...]:
        try:
            return tuple(self._write_layer(store, layer) for layer in sorted(self._layers))
        except (OSError, SafetensorError) as error:
            where = store.folder(self.checkpoint).parent
            raise HecopipeError(f"cannot save a checkpoint in {where}: {describe(error)}") from None
        finally:
            self._layers.clear()
            self.is_free.set()

    def _write_layer(self, store: CheckpointStore, layer: str) -> Part:
        tensors = {key: each.cpu().contiguous() for key, each in self._layers.pop(layer).items()}
        for key, tensor in tensors.items():
            if not tensor.isfinite().all():
                when = f" at step {name.step}" if (name := Name.parse(self.checkpoint)) else ""
                raise HecopipeError(
                    f"training diverged{when} ({key} is not finite): try a lower --lr"
                )
        path = store.folder(self.checkpoint) / f"{layer}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            save_file(tensors, partial, metadata={"format_version": str(FORMAT_VERSION)})
            file = FileRef.of(partial, f"{self.checkpoint}/{path.name}")
        return Part(file, tuple(dict.fromkeys(map(parameter_of, tensors))))


def read_parts(
    store: CheckpointStore, files: Iterable[FileRef]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the files' tensors by key. Checksums were verified when the checkpoint was chosen."""
    for file in files:
        try:
            with safe_open(store.path(file), "pt") as part:
                for key in part.keys():  # noqa: SIM118 (it is no dictionary)
                    yield key, part.get_tensor(key)
        except (FileNotFoundError, SafetensorError):
            raise RetryableError(f"{file.name} is missing or damaged") from None
