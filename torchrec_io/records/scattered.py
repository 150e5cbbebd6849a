"""A stream's records, which are put in order without moving their bytes."""

from collections.abc import Sequence

import numpy as np

from .. import codec
from ..codec.interface import NO_DATA, Array, InFiles, InMemory
from .batch import Records, room_for


class Scattered(Records):
    """Records in several buffers. They are copied into one when they are first used."""

    def __init__(self, buffers: list[Array], owners: Array, table: Array, names: Sequence[str]):
        super().__init__(NO_DATA, table, names)
        self.buffers, self.owners = buffers, owners

    @classmethod
    def of(cls, parts: Sequence[Records]) -> "Scattered":
        buffers: list[Array] = []
        owners = []
        for part in parts:
            if isinstance(part, Scattered) and part.buffers:
                owners.append(part.owners + len(buffers))
                buffers += part.buffers
            else:
                owners.append(np.full(len(part), len(buffers), np.int64))
                buffers.append(part.data)
        table = np.concatenate([part.table for part in parts], axis=1)
        return cls(buffers, np.concatenate(owners), table, parts[0].names)

    def __getitem__(self, which: slice | Array) -> Records:
        if not self.buffers:
            return super().__getitem__(which)
        table = np.ascontiguousarray(self.table[:, which])
        chosen = Scattered(self.buffers, self.owners[which].copy(), table, self.names)
        chosen.pending = self.pending
        return chosen

    def _source(self) -> InMemory | InFiles:
        self._gather()
        return super()._source()

    def load(self) -> None:
        self._gather()
        super().load()

    def _gather(self) -> None:
        if self.buffers:
            room = room_for(self)
            codec.active().collect(self.buffers, self.owners, self.starts, self.ends, room.data)
            self.data, self.table, self.buffers = room.data, room.table, []


def join(parts: Sequence[Records]) -> Records:
    return parts[0] if len(parts) == 1 else Scattered.of(parts)
