"""Mutates valid input, and checks that the engines agree and fail only with a TFRecordError.

    python tests/fuzz/fuzz.py TARGET SECONDS [SEED]

tests/fuzz/run does this with the extension built under AddressSanitizer and UBSan. Nothing here
imports torch, which keeps that quick.
"""

import gzip
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import images
import numpy as np
from crc32c import crc32c

import torchrec_io as tio
from torchrec_io.codec import messages
from torchrec_io.codec.framing import Check, FileTable
from torchrec_io.codec.interface import Misfit
from torchrec_io.codec.native import NativeEngine
from torchrec_io.codec.reference import Engine
from torchrec_io.features import wire
from torchrec_io.features.decoder import SpecDecoder
from torchrec_io.features.values import rows_of
from torchrec_io.features.writer import EncodeError, Encoder
from torchrec_io.records.index import find as index
from torchrec_io.records.reader import Reader
from torchrec_io.records.records import NUMBER, SIZE, START, Records
from torchrec_io.records.scanner import Scanner
from torchrec_io.storage.discovery.patterns import Selection

BYTES = [0, 1, 2, 3, 4, 8, 0x0A, 0x0B, 0x0C, 0x0D, 0x12, 0x1A, 0x22, 0x7F, 0x80, 0x81, 0xFF]
# The extension fills large outputs in another way. This record makes them so.
LARGE = wire.example({"i": np.ones(1 << 16, np.int64), "f": np.ones(1 << 17, np.float32)}, {})
rng = random.Random()


def varint(bits):
    return wire.varint(int(np.uint64(bits).astype(np.int64)))


def mutate(data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size = rng.randint(0, len(data)), rng.choice([1, 1, 1, 2, 4, 9, 10, 11, 70])
        other = rng.randint(0, len(data))
        new = rng.choice(
            [b"", bytes([rng.choice(BYTES)]) * size, rng.randbytes(size), data[other:][:size]]
        )
        data[at : at + rng.choice([0, len(new), len(new), size])] = new
    return bytes(data)


def maybe(data, chance=0.03):
    return mutate(data) if rng.random() < chance else data


def field(number, body):
    """Mutating before the length is written gets past the outer layers, as file damage cannot."""
    return maybe(wire.field(number, maybe(body)), 0.01)


def tensor():
    dtype, shape = rng.choice([1, 1, 1, *range(24)]), rng.choice([(2, 3), (2, 3), (), (0,), (4,)])
    dims = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    content = field(4, rng.randbytes(24)), field(rng.randint(5, 17), rng.randbytes(8)), b""
    return maybe(bytes([8, dtype]) + field(2, dims) + rng.choices(content, [4, 1, 1])[0], 0.2)


def string():
    size = rng.randint(0, rng.choice([9, 9, 70, 200]))
    return rng.choice([rng.randbytes(size), ("aé€😀" * size).encode()[:size]])


def feature(name):
    count = rng.choice([0, 1, 1, 1, 2, 9, 70, 300])
    if name == b"i":
        bits = rng.choice([7, 14, 28, 29, 64])
        values = [varint(rng.getrandbits(rng.randint(1, bits))) for _ in range(count)]
        unpacked = b"".join(b"\x08" + value for value in values)
        return field(3, rng.choice([unpacked, *[field(1, b"".join(values))] * 3]))
    if name == b"f":
        return field(2, field(1, rng.randbytes(4 * count)))
    if name == b"t":
        return field(1, field(1, tensor()))
    return field(1, b"".join(field(1, string()) for _ in range(count % 5)))


def entries(names, value):
    chosen = rng.sample(names, rng.choice([len(names), rng.randint(0, len(names))]))
    return b"".join(field(1, field(1, name) + field(2, value(name))) for name in chosen)


def steps(name):
    return b"".join(field(1, feature(name)) for _ in range(rng.randint(0, 3)))


def frame(payloads):
    return b"".join(map(Engine().framed, payloads))


def comparable(value):
    if not isinstance(value, np.ndarray):
        return list(map(comparable, value)) if isinstance(value, list) else value
    if value.dtype.kind in "fc":  # Python's floats do not keep a NaN's exact bits.
        value = np.where(np.isnan(value), np.nan, value)
    return value.dtype, value.shape, value.tobytes()


def on_both_engines(function):
    outcomes = []
    for engine in ("native", "python"):
        os.environ["TORCHREC_IO_ENGINE"] = engine
        try:
            outcomes.append(function())
        except (tio.TFRecordError, EncodeError) as error:
            outcomes.append((type(error), str(error)))
    assert outcomes[0] == outcomes[1], outcomes
    return outcomes[0]


def parsing(make_payload, *feature_sets):
    decoders = [SpecDecoder(features) for features in feature_sets]

    def target(folder):
        payloads, decoder = [make_payload() for _ in range(rng.randint(1, 3))], rng.choice(decoders)
        if rng.random() < 0.05:
            payloads.insert(rng.randint(0, len(payloads)), LARGE)
        bounds = np.cumsum([0] + [len(payload) + 16 for payload in payloads])
        table = np.zeros((6, len(payloads)), np.int64)
        table[START], table[SIZE], table[NUMBER] = (
            bounds[:-1],
            np.diff(bounds),
            range(len(payloads)),
        )

        def decode():
            data = np.frombuffer(frame(payloads), np.uint8).copy()
            decoded = decoder.decode(
                Records(table, ["fuzz"], [data], pending=Check.PAYLOADS),
                lambda: np.zeros(table.shape[1], np.uint64),
                np.empty,
            )
            pairs = zip(decoded.schema.fields, decoded.values, strict=True)
            try:
                return [comparable(rows_of(f.spec._batch(v, np.empty))) for f, v in pairs]
            except Misfit as misfit:
                raise tio.FeatureError(misfit.problem) from None

        return isinstance(on_both_engines(decode), list)

    return target


def open_reader(path, **options):
    selection = Selection.of(path, None)
    return Reader(selection, index.Indexer(selection.shards, 1 << 20, **options), verify=True)


def read_all(path, **options):
    reader = open_reader(path, **options)
    records = reader.locate(np.arange(len(reader))[::-1])  # Out of order, so they are gathered.
    SpecDecoder({"x": tio.VarLen(bytes)}).decode(
        records, lambda: np.zeros(len(records), np.uint64), np.empty
    )
    return [records.payload(i) for i in reversed(range(len(records)))]


def some_payloads():
    return [
        wire.example({"x": [rng.randbytes(rng.choice([1, 9, 1600]))]}, {})
        for _ in range(rng.randint(1, 5))
    ]


def framing(folder):
    payloads, path = some_payloads(), folder / "data"
    content = maybe(frame(payloads), 0.7)
    path.write_bytes(maybe(rng.choice([bytes, bytes, gzip.compress, zlib.compress])(content), 0.3))

    def salvage():
        scanner, found = Scanner(Selection.of(path, None).shards[0], 1 << 20), []
        while True:
            try:
                if (records := scanner.take(3)) is None:
                    return found
                good = records.sift()[0]
                found += map(good.payload, range(len(good)))
            except tio.CorruptRecordError as error:
                scanner.recover(error)

    for found in (on_both_engines(salvage), whole := on_both_engines(lambda: read_all(path))):
        assert isinstance(found, tuple) or set(found) <= set(payloads)
    data, limit = np.frombuffer(path.read_bytes(), np.uint8), rng.randrange(20)
    cached = (
        NativeEngine()
        .scan_cached(FileTable([(str(path), len(data), -1)]), 0, limit, 1 << 30)
        .tolist()
    )
    assert cached == Engine().scan(data, limit).tolist()[: len(cached)]
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return isinstance(whole, list)


def indexes(folder):
    payloads, path = some_payloads(), folder / "data"
    path.write_bytes(frame(payloads))
    kind = rng.choice(["native", "native", "dali"])
    (file,) = map(Path, tio.build_index(path, format=kind, directory=folder / "indexes"))
    content = bytearray(mutate(file.read_bytes()))
    if kind == "native" and rng.random() < 0.7:  # Valid checksums around the damage.
        content[56:60] = crc32c(content[64:]).to_bytes(4, "little")
        content[60:64] = crc32c(content[:60]).to_bytes(4, "little")
    file.write_bytes(content)
    found = on_both_engines(lambda: read_all(path, index=[file]))
    assert isinstance(found, tuple) or found == payloads
    for name in ("cache", "indexes"):
        shutil.rmtree(folder / name, ignore_errors=True)
    return isinstance(found, list)


def gathering(folder):
    """Batches that fill gather.c's stage or its vectors, from a mapped shard that may be cut."""
    sizes = rng.choice([[0, 1, 9], [9, 1600], [9, 1600, *range(16366, 16371)]])
    payloads, path = [rng.randbytes(rng.choice(sizes)) for _ in range(8)], folder / "data"
    numbers = np.array([2, 1, *rng.choices(range(8), k=rng.choice([0, 100, 1022, 1023, 1500]))])
    path.write_bytes(content := frame(payloads))
    os.environ["TORCHREC_IO_ENGINE"] = "native"
    reader = open_reader(path)

    def is_read_right():
        (records := reader.locate(numbers)).load()
        return all(records.payload(i) == payloads[n] for i, n in enumerate(numbers))

    assert is_read_right()
    shutil.rmtree(folder / "cache", ignore_errors=True)
    if rng.random() < 0.5:
        return True
    os.truncate(path, rng.randrange(len(content)))
    with suppress(tio.TFRecordError):
        is_read_right()
        raise AssertionError("it read a shard that was cut")
    return False


def number():
    bits = rng.choice([1, 7, 8, 24, 25, 32, 63, 64, 70])
    integer = rng.choice([1, -1]) * (rng.choice([rng.getrandbits(bits), 2**bits - 1, 2**bits]))
    floats = [rng.random(), float(integer), 1e39, -1e300, 1e-50, float("inf"), float("nan")]
    return rng.choice([integer, integer, rng.randrange(100), rng.choice(floats), True])


def value():
    """Anything that a user might write, and much that nobody should."""
    count, kind = rng.choice([0, 1, 1, 2, 2, 4, 200]), rng.randrange(6)
    if kind == 0:
        dtype = np.dtype(rng.choice(["i4", "i8", "f4", "f8", "u1", "u8", "?", "f2", ">i4", "S3"]))
        content = rng.choice([rng.randbytes, bytes])(count * dtype.itemsize + 1)
        array = np.frombuffer(content, dtype, offset=1)  # Not aligned.
        return rng.choice([array, array, array[::2], array[None], *array[:1]])
    texts = [string, lambda: string().decode(errors=rng.choice(["ignore", "surrogateescape"]))]
    odd = [None, {}, [[1]], bytearray(b"a"), 1j, range(3)]
    make = rng.choice([number, number, rng.random, *texts, lambda: rng.choice([*odd, number()])])
    return make() if kind == 1 else rng.choice([list, tuple])(make() for _ in range(count))


def encoding(folder):
    names = rng.sample(["a", "", "é€", "long " * 40], rng.randint(1, 2))
    dtypes = ["int64", "uint8", "int32", "bool", "float32", "float32", "float64", bytes, str]
    kinds = [tio.VarLen, tio.VarLen, tio.Fixed]
    specs = {n: rng.choice(kinds)(rng.choice(dtypes), rng.choice([(), (), 2])) for n in names}
    features, sample = rng.choice([None, specs]), {name: value() for name in names}

    def encode():
        payload = Encoder(features).encode(sample)
        assert NativeEngine().framed(payload) == Engine().framed(payload)
        found = messages.entries(payload, False)
        return {key: repr(messages.contents(feature)) for key, (feature,) in found.items()}

    return isinstance(on_both_engines(encode), dict)


def spans(folder):
    def message():
        return b"".join(field(rng.randint(1, 16), string()) for _ in range(rng.randint(0, 5)))

    parts = [maybe(message(), 0.1) for _ in range(rng.choice([0, 1, 1, 2, 30]))]
    data, ends = np.frombuffer(b"".join(parts), np.uint8).copy(), np.cumsum([0, *map(len, parts)])
    bounds = data, ends[:-1].copy(), ends[1:].copy()
    native, reference = NativeEngine(), Engine()
    assert native.checksums(*bounds).tolist() == reference.checksums(*bounds).tolist()
    found = native.split_fields(*bounds)
    assert comparable(found) == comparable(reference.split_fields(*bounds))
    # Any bytes as varints, with room for about as many as end in them.
    room = max(0, np.count_nonzero(data < 128) + rng.choice([0, 0, -1, 1, -70]))
    values, expected = np.empty(room, np.int64), np.empty(room, np.int64)
    try:
        native.decode_varints(data, values)
    except ValueError:
        pass
    else:
        reference.decode_varints(data, expected)
        assert values.tolist() == expected.tolist()
    if parts:  # A span that is not within the data must be refused, and not read.
        rng.choice(bounds[1:])[rng.randrange(len(parts))] = rng.choice([-1, len(data) + 1, 2**62])
        for function in (native.checksums, native.split_fields):
            with suppress(ValueError):
                function(*bounds)
                raise AssertionError("it took a span outside the data")
    return found is not None


def packing(folder):
    rows, length, values = rng.randint(1, 4), rng.randint(1, 9), np.arange(1, rng.randint(1, 30))
    pieces = []
    for row in range(rows):
        room = length
        while room and rng.random() < 0.8:
            start = rng.randint(0, len(values))
            end = rng.randint(start, len(values))
            pieces.append([row, rng.randint(1, min(room, end - start + 1)), start, end])
            room -= pieces[-1][1]
    if pieces and rng.random() < 0.3:
        rng.choice(pieces)[rng.randrange(4)] = rng.choice([-1, 1, 3, 10, 31, 2**63 - 1, -(2**63)])
    table = np.array(pieces, np.int64).reshape(-1, 4).T.copy()

    def packed(engine):
        out = [np.empty((rows, length), np.int64) for _ in range(3)]
        engine.pack_rows(table, values, np.array([-1]), np.full(length, -2), out[0])
        engine.number_rows(table, length, *out[1:])
        return np.array(out).tolist()

    try:
        found = packed(NativeEngine())
    except ValueError:
        return False
    assert found == packed(Engine())
    return True


NAMES = [b"i", b"f", b"b", b"name", b"a longer name"]
PLAIN = {"i": tio.VarLen("int64"), "f": tio.VarLen("float32", pad=0), "name": tio.VarLen(bytes)}
LISTS = {"i": tio.FeatureList(tio.VarLen("int64")), "b": tio.FeatureList(tio.VarLen(bytes))}
TARGETS = {
    "framing": framing,
    "example": parsing(
        lambda: field(1, entries(NAMES, feature)),
        PLAIN,
        {"b": tio.VarLen(tio.Hash(2**63 - 1))},
        {"b": tio.VarLen(str), "ids": tio.VarLen(tio.Hash(1000), key="b")},
        {"name": tio.Hash(7, default=-1)},
        {"i": tio.Fixed("int64"), "name": tio.VarLen(bytes)},
        {"f": tio.Fixed("float32", (2,)), "b": tio.Raw("uint8", (2,))},
        {"a longer name": tio.VarLen(tio.Raw("uint8", pad=1))},
        {"i": tio.Fixed("int32", default=0), "b": tio.Raw("bool", ("i", -1), default=0, pad=0)},
    ),
    "sequence": parsing(
        lambda: field(1, entries(NAMES[:2], feature)) + field(2, entries(NAMES, steps)),
        LISTS | {"f": tio.VarLen("float32")},
        {"f": tio.FeatureList(tio.Fixed("float32", default=0), pad=-1)},
    ),
    "tensor": parsing(
        lambda: wire.field(1, wire.field(1, wire.field(1, b"t") + wire.field(2, feature(b"t")))),
        {"t": tio.SerializedTensor(stack=False, max_fill_bytes=1 << 16)},
        {"t": tio.SerializedTensor("float32", (2, 3))},
        {"t": tio.VarLen(tio.SerializedTensor("float32", max_fill_bytes=1 << 16), pad=0)},
    ),
    "index": indexes,
    "gather": gathering,
    "image": lambda folder: images.case(rng, mutate),
    "encode": encoding,
    "spans": spans,
    "pack": packing,
}

if __name__ == "__main__":
    name, seconds, seed = (*sys.argv[1:], "0")[:3]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHREC_IO_CACHE"] = f"{scratch}/cache"
        deadline, cases, accepted = time.monotonic() + float(seconds), 0, 0
        while time.monotonic() < deadline or cases < 100:
            rng.seed(f"{seed} {cases}")
            try:
                accepted += TARGETS[name](Path(scratch))
            except BaseException:
                print(f"{name}: case {cases} of seed {seed} failed", file=sys.stderr)
                raise
            cases += 1
    print(f"{name}: {cases:,} cases, {accepted:,} read, the rest refused")
    assert accepted, "engines that refuse everything agree too"
