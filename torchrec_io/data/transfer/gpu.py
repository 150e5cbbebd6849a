"""Every call to CUDA, so that their order can be tested without a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

Device: TypeAlias = torch.device | str | int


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


def resolve(device: torch.device) -> torch.device:
    """Return a device with its index. Plain "cuda" is the GPU that this thread has chosen."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def thread_setup(device: torch.device | None) -> Callable[[], None]:
    """Return what has a new thread choose this resolved GPU or, given none, the current one."""
    if device is not None and device.type == "cuda":
        index = device.index
    elif not torch.cuda.is_initialized() or (index := torch.cuda.current_device()) == 0:
        return lambda: None  # A thread starts on GPU 0, and choosing that would create a context.
    return partial(torch.cuda.set_device, index)


class Link:
    """The way to a device that has no streams, such as "meta" or "mps". Copies are done at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def copy(self, sources: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """Start to copy buffers. Return the copies, and an event that follows them."""
        return [source.to(self.device, copy=True) for source in sources], None

    def wait(self, event: Any) -> None:
        """Have the current stream wait for an event. The host does not."""

    def wait_for_default(self) -> None:
        """Have the current stream wait for what other threads have queued."""

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Keep a tensor's memory from being reused while the current stream may read it."""


class CudaLink(Link):
    """The way to a GPU. Copies run on a side stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def pinned(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, sources: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            copies = [source.to(self.device, non_blocking=True) for source in sources]
        return copies, self._stream.record_event()

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def wait_for_default(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(torch.cuda.default_stream(self.device))

    def record_stream(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.device))


def link_to(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link(device)
