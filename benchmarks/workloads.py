"""The data that every contender reads."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Sample = dict[str, Any]
SHARDS = 4
BUCKETS = 1_000_003


@dataclass(frozen=True)
class Feature:
    """A feature in neutral terms, which each contender translates into its own."""

    form: str  # fixed, ragged, steps, hashed, raw, tensor or jpeg
    dtype: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Workload:
    features: dict[str, Feature]
    batch_size: int
    sample: Callable[[np.random.Generator], Sample]
    compression: str | None = None
    shuffle_keys: bool = False

    @property
    def forms(self) -> set[str]:
        return {feature.form for feature in self.features.values()}


def _clicks(rng: np.random.Generator) -> Sample:
    dense = {f"dense_{i}": value for i, value in enumerate(rng.random(13, np.float32))}
    sparse = {f"cat_{i}": value for i, value in enumerate(rng.integers(10**7, size=26))}
    return dense | sparse | {"label": rng.integers(2)}


def _tokens(rng: np.random.Generator) -> Sample:
    real, places = rng.integers(64, 512), np.arange(512)
    mask = (places < real).astype(np.int64)
    ids = rng.integers(30_000, size=512) * mask
    return {"ids": ids, "mask": mask, "segments": mask * (places > real // 2), "label": real % 2}


def _spectrograms(rng: np.random.Generator) -> Sample:
    return {name: rng.random(f.shape, np.float32) for name, f in _SPECTROGRAMS.items()}


def _raw_images(rng: np.random.Generator) -> Sample:
    image = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
    return {"image": image, "height": 32, "width": 32, "depth": 3, "label": rng.integers(10)}


def _tensors(rng: np.random.Generator) -> Sample:
    return {name: rng.random((256, 256, 3), np.float32) for name in ("image", "mask")}


def _jpeg(rng: np.random.Generator) -> Sample:
    """Noise at several scales, which compresses about as a photograph does."""
    import PIL.Image

    pixels = np.zeros((375, 500, 3))
    for cells, weight in ((4, 0.45), (16, 0.25), (64, 0.15), (250, 0.15)):
        noise = PIL.Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        pixels += weight * np.asarray(noise.resize((500, 375), PIL.Image.Resampling.BICUBIC))
    out = io.BytesIO()
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(out, "JPEG", quality=90)
    return {"image": out.getvalue(), "label": rng.integers(10**9)}


def _ragged(rng: np.random.Generator) -> Sample:
    count = rng.integers(1, 200)
    history, weights = rng.integers(10**7, size=count), rng.random(count, np.float32)
    return {"history": history, "weights": weights, "label": rng.integers(2)}


def _sequence(rng: np.random.Generator) -> Sample:
    steps = rng.integers(10, 60)
    states, actions = rng.random((steps, 16), np.float32), rng.integers(18, size=steps)
    return {"states": states, "actions": actions, "label": rng.integers(2)}


def _string_ids(rng: np.random.Generator) -> Sample:
    def ids() -> list[str]:
        return [f"{n:08x}" for n in rng.integers(2**32, size=rng.integers(6))]

    return {name: ids() for name in _HASHED} | {"label": rng.integers(2)}


_INT = Feature("fixed", "int64")
_LABEL = {"label": _INT}
_CLICKS = (
    {f"dense_{i}": Feature("fixed", "float32") for i in range(13)}
    | {f"cat_{i}": _INT for i in range(26)}
    | _LABEL
)
_TOKENS = dict.fromkeys(["ids", "mask", "segments"], Feature("fixed", "int64", (512,))) | _LABEL
_SPECTROGRAMS = {
    name: Feature("fixed", "float32", (201, bins))
    for name, bins in (("mixture", 21), ("speech", 22), ("noise", 22))
}
_RAW = {"image": Feature("raw", "uint8", (32, 32, 3))}
_RAW |= dict.fromkeys(["height", "width", "depth", "label"], _INT)
_TENSORS = dict.fromkeys(["image", "mask"], Feature("tensor", "float32", (256, 256, 3)))
_RAGGED = {"history": Feature("ragged", "int64"), "weights": Feature("ragged", "float32")}
_HASHED = {f"cat_{i}": Feature("hashed", "int64") for i in range(26)}
_STEPS = {"states": Feature("steps", "float32", (16,)), "actions": Feature("steps", "int64")}

PLAIN = {
    "clicks": Workload(_CLICKS, 1024, _clicks),
    "tokens": Workload(_TOKENS, 256, _tokens),
    "spectrograms": Workload(_SPECTROGRAMS, 32, _spectrograms),
    "raw images": Workload(_RAW, 256, _raw_images),
    "tensors": Workload(_TENSORS, 8, _tensors),
}
WORKLOADS = PLAIN | {
    "GZIP": Workload(_TOKENS, 256, _tokens, compression="GZIP"),
    "JPEG": Workload({"image": Feature("jpeg", "uint8", (375, 500, 3))} | _LABEL, 64, _jpeg),
    "ragged": Workload(_RAGGED | _LABEL, 256, _ragged),
    "sequences": Workload(_STEPS | _LABEL, 128, _sequence),
    "random keys": Workload(_CLICKS, 1024, _clicks, shuffle_keys=True),
    "string ids": Workload(_HASHED | _LABEL, 1024, _string_ids),
}


def specs(workload: Workload) -> dict[str, Any]:
    import torchrec_io as tio

    makers: dict[str, Callable[..., Any]] = {
        "fixed": tio.Fixed,
        "ragged": tio.VarLen,
        "hashed": lambda dtype, shape: tio.VarLen(tio.Hash(BUCKETS)),
        "steps": lambda dtype, shape: tio.FeatureList(tio.Fixed(dtype, shape), pad=0),
        "raw": tio.Raw,
        "tensor": tio.SerializedTensor,
        "jpeg": lambda dtype, shape: tio.Image(),
    }
    return {name: makers[f.form](f.dtype, f.shape) for name, f in workload.features.items()}


def prepare(name: str, root: Path, megabytes: int) -> list[str]:
    """Write a workload's shards unless they exist: whole batches, of about this size in all."""
    import torchrec_io as tio
    from torchrec_io.features import wire

    workload, folder = WORKLOADS[name], root / f"{name.replace(' ', '-')}-{megabytes}"
    if not list(folder.glob("data-*")):
        rng, features = np.random.default_rng(0), specs(workload)

        def encode() -> bytes:
            sample, keys = workload.sample(rng), list(features)
            if workload.shuffle_keys:
                rng.shuffle(keys)
            stored = {key: features[key]._encode(sample[key], {}) for key in keys}
            steps = {key: stored.pop(key) for key in keys if features[key]._is_list}
            return wire.example(stored, steps)

        # Distinct records, far beyond what gzip's window or a branch predictor remembers.
        pool, size = [], 0
        while size < 16e6 and len(pool) < 8192:
            pool.append(encode())
            size += len(pool[-1])
        batches = max(1, round(megabytes * 1e6 * len(pool) / size / SHARDS / workload.batch_size))
        per_shard = batches * workload.batch_size
        with tio.TFRecordWriter(
            folder / "data", shard_size=per_shard, compression=workload.compression
        ) as writer:
            for i in rng.permutation(SHARDS * per_shard):
                writer.write(pool[i % len(pool)])
    files = sorted(map(str, folder.glob("data-*")))
    tio.build_index(files)
    if not workload.compression and not (folder / ".dali").exists():
        tio.build_index(files, format="dali", directory=folder / ".dali")
    return files
