"""A stream's records, which are put in order without moving their bytes."""

from collections.abc import Sequence

import numpy as np

from .. import codec
from ..codec.interface import NO_DATA, READ_OK, Array, Check, FileTable, InFiles, InMemory
from ..storage.files import LocalFile, Source
from ..storage.threads import each_file
from .records import END, START, Records, room_for, scratch_for

_UNREAD = -1


class ShardReader:
    """Reads records that a stream has taken by their headers alone."""

    def __init__(self, shards: list[Source]) -> None:
        self._shards = shards
        self._local = [shard for shard in shards if isinstance(shard, LocalFile)]
        self.table: FileTable | None = None
        """Set if all the shards are local."""
        if len(self._local) == len(shards):
            self.table = FileTable((f.location.path, f.size, f.version) for f in self._local)

    def read(self, records: Records) -> Records:
        """Return the records in a buffer of their own, unchecked."""
        room = room_for(records)
        if self.table is not None:
            ranges = room.files, room.offsets, room.sizes
            status, at = codec.active().read(self.table, *ranges, Check.NOTHING, room.data)
            if status != READ_OK:
                raise self._local[room.files[at]].failure(status)
            return room

        def read_one(row: list[int]) -> None:
            shard, offset, start, end = row
            self._shards[shard].read_into(room.data[start:end], offset)

        rows = np.transpose([room.files, room.offsets, room.starts, room.ends]).tolist()
        each_file(read_one, rows, remote=True)
        return room


class Scattered(Records):
    """Records in several buffers, or still in their files. They are brought together when used."""

    def __init__(
        self,
        buffers: list[Array],
        owners: Array,
        table: Array,
        names: Sequence[str],
        reader: ShardReader | None,
    ) -> None:
        super().__init__(NO_DATA, table, names)
        self._buffers, self._reader = buffers, reader
        self._owners: Array | None = owners
        """Each record's buffer, or `_UNREAD`. None once they are all in `data`."""

    @classmethod
    def unread(cls, records: Records, reader: ShardReader) -> "Scattered":
        return cls([], np.full(len(records), _UNREAD), records.table, records.names, reader)

    @classmethod
    def of(cls, parts: Sequence[Records]) -> "Scattered":
        buffers: list[Array] = []
        owners, reader = [], None
        for part in parts:
            if isinstance(part, Scattered) and (own := part._owners) is not None:
                owners.append(np.where(own == _UNREAD, own, own + len(buffers)))
                buffers += part._buffers
                reader = reader or part._reader
            else:
                owners.append(np.full(len(part), len(buffers), np.int64))
                buffers.append(part.data)
        table = np.concatenate([part.table for part in parts], axis=1)
        return cls(buffers, np.concatenate(owners), table, parts[0].names, reader)

    def __getitem__(self, which: slice | Array) -> Records:
        if self._owners is None:
            return super().__getitem__(which)
        table, owners = np.ascontiguousarray(self.table[:, which]), self._owners[which].copy()
        chosen = Scattered(self._buffers, owners, table, self.names, self._reader)
        chosen.pending = self.pending
        return chosen

    def _source(self) -> InMemory | InFiles:
        if self._reader and self._reader.table and not self._buffers:
            sizes = self.sizes
            scratch = scratch_for(len(sizes), int(sizes.max(initial=0)))
            return InFiles(self._reader.table, self.files, self.offsets, sizes, scratch)
        self._gather()
        return super()._source()

    def load(self) -> None:
        self._gather()
        super().load()

    def _gather(self) -> None:
        if self._owners is None:
            return
        if self._reader and not self._buffers:
            whole = self._reader.read(self)
        else:
            buffers, owners, table = self._buffers, self._owners, self.table
            if self._reader and (is_unread := owners == _UNREAD).any():
                rest, table = self._reader.read(self[is_unread]), table.copy()
                table[START, is_unread], table[END, is_unread] = rest.starts, rest.ends
                buffers, owners = [*buffers, rest.data], np.where(is_unread, len(buffers), owners)
            whole = room_for(self)
            codec.active().collect(buffers, owners, table[START], table[END], whole.data)
        self.data, self.table = whole.data, whole.table
        self._buffers, self._owners, self._reader = [], None, None


def join(parts: Sequence[Records]) -> Records:
    return parts[0] if len(parts) == 1 else Scattered.of(parts)
