"""A batch of sequences that differ in length."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, SupportsIndex, overload

import torch

from .compat import lightning
from .compat import torch as torch_compat


# Not frozen, since Lightning casts a dataclass by assigning to the fields of a copy.
@dataclass(eq=False)
class Ragged:
    """Rows of different lengths, end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    This is the layout of `nn.EmbeddingBag(include_last_offset=True)` and of jagged nested tensors.
    It is a pytree node, which DDP and the trainers move, and `torch.compile`, `torch.export` and
    `torch.load` accept.

    Attributes:
        values: `[total, ...]`.
        offsets: int64 `[B + 1]`, from 0 to `total`.

    Examples:
        >>> rows = tio.Ragged(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]))
        >>> rows[1], rows.lengths
        (tensor([2, 3]), tensor([1, 2]))
        >>> rows.to_padded(0)
        tensor([[1, 0],
                [2, 3]])
    """

    values: torch.Tensor
    offsets: torch.Tensor

    @property
    def lengths(self) -> torch.Tensor:
        """The length of each row, as int64 `[B]`."""
        return self.offsets.diff()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, row: SupportsIndex) -> torch.Tensor: ...
    @overload
    def __getitem__(self, row: slice) -> "Ragged": ...
    def __getitem__(self, row: SupportsIndex | slice) -> "torch.Tensor | Ragged":
        if isinstance(row, slice):
            rows = range(len(self))[row]
            if rows.step != 1:
                raise ValueError("A slice of a Ragged cannot have a step.")
            offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        if not -len(self) <= (number := operator.index(row)) < len(self):
            raise IndexError(f"Row {number} is out of range for {len(self)} rows.")
        start, end = self.offsets[number % len(self) :][:2].tolist()
        return self.values[start:end]

    def __iter__(self) -> Iterator[torch.Tensor]:
        if not torch.compiler.is_compiling() and lightning.lightning_guesses_batch_size():
            return iter([self.offsets[1:]])  # One tensor whose length is the batch size.
        return iter(torch.split(self.values, self.lengths.tolist()) if len(self) else ())

    def to_padded(self, value: float = 0) -> torch.Tensor:
        """Return `[B, longest, ...]`, with `value` after the end of each row."""
        mask = self._mask()
        out = self.values.new_full((*mask.shape, *self.values.shape[1:]), value)
        # Indexing has no kernels for the wider unsigned types, so those move as signed ones.
        signed = _SIGNED.get(out.dtype)
        if signed is None:
            out[mask] = self.values
        else:
            out.view(signed)[mask] = self.values.view(signed)
        return out

    def to_nested(self) -> torch.Tensor:
        """Return a jagged nested tensor that shares `values`."""
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets)

    def to_sparse(self) -> torch.Tensor:
        """Return a sparse COO tensor `[B, longest, ...]`, as `tf.io.VarLenFeature` gives."""
        mask = self._mask()
        size = (*mask.shape, *self.values.shape[1:])
        return torch.sparse_coo_tensor(
            mask.nonzero().T, self.values, size, is_coalesced=True, check_invariants=False
        )

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """Like `Tensor.to`. A dtype applies to `values` alone."""
        values = self.values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        return Ragged(values, self.offsets.to(values.device, non_blocking=non_blocking))

    def pin_memory(self) -> "Ragged":
        """Return a copy in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return Ragged(self.values.pin_memory(), self.offsets.pin_memory())

    @property
    def device(self) -> torch.device:
        """The device that holds the tensors."""
        return self.values.device

    def record_stream(self, stream: torch.Stream) -> None:
        """Like `Tensor.record_stream`."""
        self.values.record_stream(stream)
        self.offsets.record_stream(stream)

    @property
    def data(self) -> "Ragged":
        """This Ragged. DDP reads `.data.device` and calls `.data.record_stream`."""
        return self

    def _mask(self) -> torch.Tensor:
        lengths = self.lengths
        longest = int(lengths.max()) if len(self) else 0
        return torch.arange(longest, device=lengths.device) < lengths[:, None]


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

torch_compat.register_dataclass(Ragged, "torchrec_io.Ragged")
torch.serialization.add_safe_globals([Ragged])
torch_compat.move_with_ddp(Ragged)
