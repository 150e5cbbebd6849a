"""Every use of a private part of PyTorch."""

import copy
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed.utils
from torch._utils import ExceptionWrapper
from torch.utils import _pytree
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory


def collate_with(function: Callable[[Any], Any], *kinds: type) -> None:
    """Have `default_collate` leave samples of these types to `function`."""
    for kind in kinds:
        default_collate_fn_map.setdefault(kind, lambda batch, **options: function(batch))


def note_collate_errors(kind: type, note: str) -> None:
    """Have `default_collate` do as it would for exactly this type, and add a note if that fails."""

    def collate_or_note(samples: Any, **options: Any) -> Any:
        others = {key: found for key, found in default_collate_fn_map.items() if key is not kind}
        try:
            return collate(samples, collate_fn_map=others)
        except TypeError as error:  # PyTorch's own, which others may rely on.
            error.add_note(note)
            raise

    default_collate_fn_map.setdefault(kind, collate_or_note)


class StandIn:
    """A mixin for a container of ours that other code is to take for a dict, a list or a tuple.

    It pickles as that `plain` type. PyTorch's tree functions, and so torchvision's transforms,
    flatten it as one.
    """

    __slots__ = ()
    plain: ClassVar[type]

    def __init_subclass__(cls, plain: type | None = None) -> None:
        if plain is not None:
            cls.plain = plain
            node = _pytree.SUPPORTED_NODES[plain]
            _pytree.register_pytree_node(
                cls,
                node.flatten_fn,
                node.unflatten_fn,
                flatten_with_keys_fn=node.flatten_with_keys_fn,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)


class TensorStandIn(torch.Tensor):
    """A tensor of ours that other code takes for a plain one, as its results and copies are."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.plain(), memo)


def with_plain_containers(tree: Any) -> Any:
    """Rebuild nested containers, with each `StandIn` as its plain type."""
    return _pytree.tree_map(lambda leaf: leaf, tree)


def register_dataclass(kind: type, saved_name: str) -> None:
    """Make a dataclass a pytree node that an exported program can take."""
    # PyTorch 2.6 warns of a deprecated call of its own.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.export.register_dataclass(kind, serialized_type_name=saved_name)
    if torch.__version__ < "2.13":  # Older releases may look in a second registry.
        from torch.fx._pytree import register_pytree_flatten_spec

        names = [field.name for field in dataclasses.fields(kind)]
        register_pytree_flatten_spec(
            kind, lambda tree, spec: [getattr(tree, name) for name in names]
        )


def move_with_ddp(kind: type) -> None:
    """Have DDP and FSDP move inputs of this type, which must act like a PackedSequence."""
    # They have no hook. Their module only ever gives this name to `isinstance`, which takes tuples.
    names = vars(torch.distributed.utils)
    names["PackedSequence"] = (names["PackedSequence"], kind)


def current_error(where: str) -> Any:
    """Wrap the error that is being handled, so that a DataLoader raises it at its batch's turn."""
    return ExceptionWrapper(where=where)


def stop_workers(batches: Any) -> None:
    batches._shutdown_workers()


def is_unedited(value: Any) -> bool:
    """Whether a value is a tensor that no operation has changed in place."""
    return isinstance(value, torch.Tensor) and not (value.is_inference() or value._version)


def keep_alive(tensors: list[torch.Tensor], sources: list[Any]) -> None:
    """Tie each source to a tensor's storage, even if that is moved to shared memory."""
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.untyped_storage()._source = source  # type: ignore[attr-defined]


# ---- Getting a batch that is already on a device past a DataLoader's `pin_memory=True` ----


class _Delivered(StandIn):
    """A container that `pin_memory=True` leaves alone, since pinning a CUDA tensor is an error."""

    def pin_memory(self) -> Any:
        return self.plain(self)


class _DeliveredTensor(TensorStandIn):
    """A tensor that `pin_memory=True` leaves alone, where its container cannot see to that."""

    def pin_memory(self, device: Any = None) -> torch.Tensor:
        return self.plain()


_ON_DEVICE = {t: type(t.__name__, (_Delivered, t), {}, plain=t) for t in (dict, list, tuple)}
# Older releases of PyTorch look inside a container without asking it.
_CONTAINERS_ANSWER = pin_memory(type("Probe", (dict,), {"pin_memory": lambda self: True})()) is True


def unpinnable(batch: Any, map_leaves: Callable[[Any, Any], Any]) -> Any:
    """Return the same batch, in a form that pinning leaves as it is."""

    def mark(leaf: Any) -> Any:
        is_on_device = type(leaf) is torch.Tensor and not leaf.is_cpu
        return leaf.as_subclass(_DeliveredTensor) if is_on_device else leaf

    if type(batch) in _ON_DEVICE and _CONTAINERS_ANSWER:
        return _ON_DEVICE[type(batch)](batch)
    return map_leaves(mark, batch)
