import numpy as np

from torchrec_io.codec import memory


def test_a_block_is_reused_only_after_its_last_view_dies():
    first = memory.empty((300, 1111), np.dtype(np.float32))
    address, view = first.ctypes.data, first[2:].T[0]
    del first
    second = memory.empty((300, 1111), np.dtype(np.float32))
    assert second.ctypes.data != address
    del view
    assert memory.empty((300, 1111), np.dtype(np.float32)).ctypes.data == address


def idle_bytes():
    return sum(size * len(blocks) for size, blocks in memory._ordinary._idle.items())


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory._ordinary, "_idle", {})
    held = [memory.empty_bytes(1 << 25) for _ in range(20)]
    held.clear()
    assert 0 < idle_bytes() <= 1 << 28
    for size in range(20, 28):
        held += [memory.empty_bytes(1 << size) for _ in range(8)]
        held.clear()
    assert idle_bytes() <= 1 << 29


def test_growing_arrays_leave_no_idle_blocks_of_each_size(monkeypatch):
    monkeypatch.setattr(memory._ordinary, "_idle", {})
    for megabytes in (1, 2, 3, 4, 2, 1):
        arrays = [memory.empty_bytes(megabytes << 20) for _ in range(3)]
        del arrays
    assert {size: len(idle) for size, idle in memory._ordinary._idle.items() if idle} == {
        4 << 20: 3
    }
