"""Getting a batch that is already on a device past a DataLoader's `pin_memory=True`."""

from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .device import map_leaves
from .tensors import register_like


def exempt(batch: Any) -> Any:
    """Return the same batch, in a form that pinning leaves as it is."""
    if type(batch) in _ON_DEVICE and _CONTAINERS_ANSWER:
        return _ON_DEVICE[type(batch)](batch)
    return map_leaves(_DeliveredTensor.mark, batch)


class _Delivered:
    """Pinning a CUDA tensor is an error, so this answers `pin_memory=True` itself."""

    plain: type

    def pin_memory(self) -> Any:
        return self.plain(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)


class _DeliveredTensor(torch.Tensor):
    """The same, for a tensor whose container cannot answer."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def mark(cls, leaf: Any) -> Any:
        return leaf.as_subclass(cls) if type(leaf) is torch.Tensor and not leaf.is_cpu else leaf

    def pin_memory(self, device: Any = None) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.pin_memory().__reduce_ex__(protocol)


_ON_DEVICE = {
    plain: type(plain.__name__, (_Delivered, plain), {"plain": plain})
    for plain in (dict, list, tuple)
}
for _plain, _kind in _ON_DEVICE.items():
    register_like(_kind, _plain)
# Older releases of PyTorch look inside a container without asking it.
_CONTAINERS_ANSWER = pin_memory(type("Probe", (dict,), {"pin_memory": lambda self: True})()) is True
