"""Moving a whole batch to a device in one copy."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..ragged import Ragged
from .tensors import is_plain, to_array

Device: TypeAlias = torch.device | str | int

_ALIGNMENT = 256
_LARGE = 1 << 20


def check(device: Device | None) -> torch.device | None:
    """Return a device that can be used, or None for the CPU."""
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            why = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            raise RuntimeError(
                f'device="{device}" needs CUDA, but PyTorch {torch.__version__} {why}. '
                "Leave out device= to get tensors on the CPU."
            )
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise RuntimeError(f'device="{device}" does not exist: {count} GPUs are visible.')
    return None if device.type == "cpu" else device


def current(device: torch.device) -> torch.device:
    """Resolve plain "cuda" to the GPU that this thread has chosen."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested mappings, lists, tuples and `Ragged`s with `function` applied to the rest."""
    if isinstance(tree, Ragged):
        return Ragged(function(tree.values), function(tree.offsets))
    if isinstance(tree, Mapping):
        items = {name: map_leaves(function, value) for name, value in tree.items()}
        if type(tree) is dict or not hasattr(tree, "update"):
            return items
        clone: Any = copy.copy(tree)
        clone.update(items)
        return clone
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(map_leaves(function, item) for item in tree))
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, x) for x in tree)
    return function(tree)


class _Slot:
    """Stands for a tensor while its bytes are in the buffer."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape, self.size = tensor.dtype, tensor.shape, tensor.nbytes
        self.offset = 0


class Staged(NamedTuple):
    """A batch whose tensors lie side by side in one host buffer, small ones first."""

    tree: Any
    buffer: torch.Tensor
    small: int
    """Where the small tensors end."""
    device: torch.device

    def send(self) -> torch.Tensor:
        """Start the copy, on the current stream."""
        return self.buffer.to(self.device, non_blocking=self.device.type == "cuda")

    def unpack(self, sent: torch.Tensor) -> Any:
        """Return the batch as typed, shaped views of what `send` returned."""
        # A loop that keeps its labels should not keep every image with them.
        small = sent[: self.small].clone() if 0 < self.small < len(sent) else sent

        def view(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                source = small if leaf.size < _LARGE else sent
                own = source[leaf.offset : leaf.offset + leaf.size]
                # `data` gives each its own version counter, so that autograd tells them apart.
                return own.view(leaf.dtype).view(leaf.shape).data
            return leaf.to(self.device) if isinstance(leaf, torch.Tensor) else leaf

        return map_leaves(view, self.tree)


def stage(batch: Any, device: torch.device) -> Staged:
    """Copy a batch's tensors into one buffer, which is pinned if the device is a GPU."""
    slots: list[tuple[_Slot, torch.Tensor]] = []

    def replace(leaf: Any) -> Any:
        if not is_plain(leaf):
            return leaf
        slots.append((_Slot(leaf), leaf))
        return slots[-1][0]

    tree = map_leaves(replace, batch)
    size = small = 0
    for slot, _ in sorted(slots, key=lambda pair: pair[0].size):
        slot.offset, size = size, size + -(-slot.size // _ALIGNMENT) * _ALIGNMENT
        small = size if slot.size < _LARGE else small
    # PyTorch's pinned allocator recycles its blocks, and holds one back until copies from it end.
    is_cuda = device.type == "cuda"
    context: AbstractContextManager[Any] = torch.cuda.device(device) if is_cuda else nullcontext()
    with context:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    host = buffer.numpy()
    for slot, tensor in slots:
        if slot.size:
            array = to_array(tensor)
            np.ndarray(array.shape, array.dtype, host, slot.offset)[...] = array
    return Staged(tree, buffer, small, device)


class SideStream:
    """Copies a batch on a stream of its own, so that the one before it can train meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, staged: Staged) -> Callable[[], Any]:
        """Start the copy. The result gives the batch, ready for the stream that is current then."""
        if self._stream is None:
            sent = staged.send()
            return lambda: staged.unpack(sent)
        with torch.cuda.stream(self._stream):
            sent = staged.send()
            copied = self._stream.record_event()

        def finish() -> Any:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(copied)
            # The block belongs to the side stream, which must not reuse it under the consumer.
            sent.record_stream(consumer)
            return staged.unpack(sent)

        return finish
