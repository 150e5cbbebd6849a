"""Builds files by hand, so that expected values never come from the code under test."""

import gzip
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from crc32c import crc32c

import torchrec_io as tio

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
ID = {"id": tio.Fixed("int64")}
COMPRESS = {None: bytes, "GZIP": lambda data: gzip.compress(data, mtime=0), "ZLIB": zlib.compress}


def masked_crc(data):
    crc = crc32c(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(*payloads):
    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    pairs = zip(lengths, payloads, strict=True)
    return b"".join(n + masked_crc(n) + payload + masked_crc(payload) for n, payload in pairs)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, body):
    return varint(number * 8 + 2) + varint(len(body)) + body


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))) if values else b"")


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)) if values else b"")


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def entries(features):
    return b"".join(field(1, field(1, k.encode()) + field(2, v)) for k, v in features.items())


def example(features=(), lists=None, **more):
    payload = field(1, entries(dict(features, **more)))
    if lists:
        steps = {name: b"".join(field(1, step) for step in each) for name, each in lists.items()}
        payload += field(2, entries(steps))
    return payload


def write(path, payloads, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESS[compression](framed(*payloads)))
    return path


def numbered(folder, sizes, compression=None):
    """Write shards whose records have the ids 0, 1, ..., and that many tokens modulo 4."""
    paths, first = [], 0
    for shard, size in enumerate(sizes):
        numbers = range(first, first + size)
        payloads = [example(id=ints(i), tokens=ints(*[i] * (i % 4))) for i in numbers]
        paths.append(write(folder / f"part-{shard:05d}", payloads, compression))
        first += size
    return paths


def flip(path, position, mask=0xFF):
    content = bytearray(path.read_bytes())
    content[position] ^= mask
    path.write_bytes(content)


def flip_quietly(path, position):
    """Damage a file as a failing disk does, which leaves its time alone."""
    before = path.stat()
    flip(path, position)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def plain(value):
    """Turn a sample or a batch into lists and dicts."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | tio.Ragged):
        return [plain(item) for item in value]
    if hasattr(value, "keys"):
        return {name: plain(value[name]) for name in value}
    return value


def id_batches(batches):
    return [batch["id"].reshape(-1).tolist() for batch in batches]


def ids(batches):
    return [i for batch in id_batches(batches) for i in batch]


def python(*arguments, check=True, **options):
    """Run Python in a new process that can import the tests."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=environment, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, **options):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}", *loopback]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return python(*launcher, *arguments, env={"GLOO_SOCKET_IFNAME": interface}, **options)


def open_files():
    return len(os.listdir("/dev/fd"))
