"""Local shards that are kept mapped or open, for shuffled reads.

An engine gathers many small records from mapped shards with one system call. And a batch from
thousands of shards has about one record in each, so opening each file would take longer than
reading the record. With few shards, each read opens and closes its own.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import codec
from ..codec.framing import NOT_OPEN, FileTable
from ..codec.interface import Array
from .records import NUMBER, SIZE, Records

try:
    import fcntl
    import resource
except ImportError:  # Windows
    fcntl = resource = None  # type: ignore[assignment]

_MANY = 32
_LOWEST = 1024  # Lower numbers are left to others, since `select` takes no higher ones.
_MAX_GATHERED = 1 << 14  # As in the C. A larger record gains nothing from a mapping.
_MAX_MAPPINGS = 1 << 14  # A quarter of what Linux allows a process by default.
# The first touch of each 64 kB of a mapping costs about what gathering saves on 32 records. So a
# process maps its shards only once it has made that many reads, and a short-lived one never does.
_BYTES_A_READ = 1 << 11

_mapped_tables: "weakref.WeakValueDictionary[int, OpenFiles]" = weakref.WeakValueDictionary()


class OpenFiles(FileTable):
    """A table that maps and opens its files as shuffled batches come to them, until it dies.

    All such tables in a process use half, at most, of what `ulimit -n` allows above 1,024. A fork
    shares the descriptors, which is safe since every read names its offset.
    """

    def __init__(self, files: Iterable[tuple[str, int, int]]) -> None:
        self._files = list(files)
        super().__init__(self._files)
        self._wants_more = len(self._files) > _MANY and fcntl is not None
        self._opened: dict[int, int] = {}
        self._mapped: dict[int, tuple[int, int, object] | None] = {}  # None where mapping failed.
        self._start_process()
        weakref.finalize(self, _close, self._opened).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._files,)

    def _start_process(self) -> None:
        """Forget the mappings. A fork inherits them, but not the pages that are in place."""
        self._pid = os.getpid()
        self._unmapped = {number for number, (_, size, _) in enumerate(self._files) if size > 0}
        self._reads_before_mapping = int(self.stamps[:, 1].sum()) // _BYTES_A_READ
        self.set_mapping(slice(None), 0, 0)

    def prepare(self, records: Records) -> None:
        """Map and open the files of records that are about to be read, where that saves time."""
        if self._pid != os.getpid():
            self._start_process()
        if not (self._unmapped or self._wants_more) or (count := records.table.shape[1]) < 2:
            return
        cell = records.table.item
        is_in_order = cell(NUMBER, 1) in (0, cell(NUMBER, 0) + 1)  # Neighbours are one read anyway.
        if self._unmapped and cell(SIZE, 0) <= _MAX_GATHERED and not is_in_order:
            self._reads_before_mapping -= count
            if self._reads_before_mapping <= 0:
                self._map(records.files)
        if self._wants_more:
            self._keep_open(records.files)

    def _map(self, files: Array) -> None:
        if id(self) not in _mapped_tables:
            others = (ref() for ref in _mapped_tables.valuerefs())  # Safe beside other threads.
            if not _fit_in_memory([self, *filter(None, others)]):
                self._unmapped.clear()
                return
            _mapped_tables[id(self)] = self
        for file in self._unmapped.intersection(files.tolist()):
            path, size, mtime_ns = self._files[file]
            mapping = codec.active().map_file(os.fsencode(path), size, mtime_ns)
            if mapping := self._mapped.setdefault(file, mapping):  # Another thread may have won.
                self.set_mapping(file, *mapping[:2])
            self._unmapped.discard(file)

    def _keep_open(self, files: Array) -> None:
        if np.count_nonzero(files[1:] != files[:-1]) <= _MANY:
            return
        highest = (_LOWEST + os.sysconf("SC_OPEN_MAX")) // 2
        for file in set(files[self.descriptors[files] == NOT_OPEN].tolist()):
            if self.descriptors[file] != NOT_OPEN:  # Another thread has been quicker.
                continue
            if (fd := _open(self.path(file), highest)) is None:
                self._wants_more = False
                return
            if self._opened.setdefault(file, fd) != fd:
                os.close(fd)
            self.descriptors[file] = self._opened[file]
        if NOT_OPEN not in self.descriptors:
            self._wants_more = False


def _fit_in_memory(tables: list[OpenFiles]) -> bool:
    """Whether all these files may be mapped.

    Only cached data gains from a mapping, and page tables grow with the data that has been read.
    Under `ulimit -v`, mappings would take the address space that the program needs.
    """
    if resource is None or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return False
    sizes = np.concatenate([table.stamps[:, 1] for table in tables])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return len(sizes) <= _MAX_MAPPINGS and int(sizes.sum()) <= memory // 2


def _open(path: str, highest: int) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            if not os.fstat(file.fileno()).st_nlink:  # That is how a replaced one is noticed.
                return None
            fd = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
    except OSError:  # If the file is to blame, reading it will say so.
        return None
    if fd < highest:
        return fd
    os.close(fd)
    return None


def _close(descriptors: dict[int, int]) -> None:
    for fd in descriptors.values():
        os.close(fd)
