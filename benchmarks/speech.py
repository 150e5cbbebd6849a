"""The speech workload: its files, and each way of decoding them, whole or as random crops."""

import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .contenders import CORES

RATE = 16_000
BATCH_SAMPLES, CROP = 60 * RATE, 2 * RATE

Batches = Iterator[tuple[Any, list[int], list[int]]]
"""Sounds, which may be padded, with their records' numbers and their lengths."""


def utterance(rng: np.random.Generator) -> bytes:
    """Return 2 to 20 s of syllables of a gliding tone over noise. FLAC halves it, as speech."""
    import soundfile

    t = np.arange(rng.integers(2 * RATE, 20 * RATE)) / RATE
    phase = 2 * np.pi * rng.uniform(90, 250) * t + 12 * np.sin(5 * t)
    voice = sum(np.sin(k * phase) / k for k in (1, 2, 3, 5)) + 0.1 * rng.normal(size=len(t))
    sound = 0.1 * voice * np.sin(11 * t).clip(0) + 0.001 * rng.normal(size=len(t))
    soundfile.write(out := io.BytesIO(), sound, RATE, format="FLAC")
    return out.getvalue()


def write(folder: Path, count: int) -> list[str]:
    """Write shards unless they exist."""
    import torchrec_io as tio

    if not list(folder.glob("speech-*")):
        rng = np.random.default_rng(0)
        pool = [utterance(rng) for _ in range(200)]
        with tio.TFRecordWriter(folder / "speech", shard_size=count // 8) as writer:
            for number in range(count):
                writer.write({"speech": pool[number % len(pool)], "number": number})
    files = sorted(map(str, folder.glob("speech-*")))
    tio.build_index(files)
    return files


def in_memory(files: list[str]) -> list[bytes]:
    import torchrec_io as tio

    return tio.TFRecordDataset(files, {"speech": tio.Fixed(bytes)}).column("speech")


def _batching(files: list[str], crops: bool) -> tuple[Any, Any]:
    """Return the samples' lengths, and a sampler of batches of 60 s."""
    import torchrec_io as tio

    lengths = tio.TFRecordDataset(files, {"speech": tio.Audio()}).lengths("speech").numpy()
    lengths = lengths.clip(max=CROP) if crops else lengths
    return lengths, tio.BucketSampler(lengths, max_tokens=BATCH_SAMPLES)


def ours(files: list[str], crops: bool) -> Batches:
    import torchrec_io as tio

    spec = tio.Audio(max_length=CROP, crop="random", pad=0) if crops else tio.Audio(pad=0)
    dataset = tio.TFRecordDataset(files, {"speech": spec, "number": tio.Fixed("int64")})
    lengths, sampler = _batching(files, crops)
    loader = tio.Loader(dataset, batch_sampler=sampler, threads=CORES)
    while True:
        for batch in loader:
            numbers = batch["number"].tolist()
            yield batch["speech"], numbers, lengths[numbers].tolist()


def soundfile_alone(files: list[str], crops: bool) -> Batches:
    """Decode bytes that are in memory already, on as many threads. Nothing is padded or joined."""
    import soundfile

    sounds, rng = in_memory(files), np.random.default_rng(0)

    def decode(encoded: bytes, draw: float) -> Any:
        with soundfile.SoundFile(io.BytesIO(encoded)) as file:
            if crops:
                file.seek(int(draw * (file.frames - CROP + 1)))
            return file.read(CROP if crops else -1, "float32")

    def batch(numbers: list[int], draws: Any) -> tuple[Any, list[int], list[int]]:
        found = [decode(sounds[n], draw) for n, draw in zip(numbers, draws, strict=True)]
        return found, numbers, list(map(len, found))

    sampler, coming = _batching(files, crops)[1], deque()
    with ThreadPoolExecutor(CORES) as pool:
        while True:
            for numbers in sampler:
                coming.append(pool.submit(batch, numbers, rng.random(len(numbers))))
                if len(coming) > 2 * CORES:
                    yield coming.popleft().result()


def check(batches: Batches, files: list[str], crops: bool) -> None:
    """Check that each sound is what `soundfile.read` gives, or 2 s from anywhere in that."""
    import soundfile

    sounds, starts = in_memory(files), set()
    for _ in range(3):
        for found, number, length in zip(*next(batches), strict=True):
            whole = soundfile.read(io.BytesIO(sounds[number]), dtype="float32")[0]
            assert length == (CROP if crops else len(whole)) and not found[length:].any()
            starts.add(whole.tobytes().index(np.asarray(found[:length]).tobytes()))
    assert len(starts) > 50 if crops else starts == {0}
