"""Episodes built by hand, and windows cut from whole episodes by plain indexing."""

import io

import numpy as np
import PIL.Image

import torchrec_io as tio
from tests.support import example, floats, ints, plain, strings, write

FEATURES = {
    "id": tio.Fixed("int64"),
    "steps": {
        "action": tio.VarLen("float32", (2,)),
        "number": tio.VarLen("int64"),
        "text": tio.VarLen(str),
        "image": tio.VarLen(tio.Image()),
    },
}
SMALL = {"id": FEATURES["id"], "steps": {k: FEATURES["steps"][k] for k in ("action", "number")}}


def pixels(episode, step, size=10):
    return np.random.default_rng([episode, step]).integers(0, 256, (3, size, size), np.uint8)


def png(planes):
    PIL.Image.fromarray(planes.transpose(1, 2, 0)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def episode(e, n):
    """What episode number `e`, of `n` steps, holds."""
    steps = {
        "action": [[e, t + 0.5] for t in range(n)],
        "number": [1000 * e + t for t in range(n)],
        "text": [f"task {e}" + "!" * (t // 2) for t in range(n)],
        "image": [pixels(e, t).tolist() for t in range(n)],
    }
    return {"id": e, "steps": steps}


def payload(e, n, without=(), **more):
    steps = episode(e, n)["steps"]
    features = {
        "id": ints(e),
        "steps/action": floats(*np.ravel(steps["action"])),
        "steps/number": ints(*steps["number"]),
        "steps/text": strings(*map(str.encode, steps["text"])),
        "steps/image": strings(*(png(pixels(e, t)) for t in range(n))),
    }
    return example({k: v for k, v in features.items() if k not in without} | more)


def shards(folder, lengths, compression=None, per_shard=2, first=0):
    payloads = [payload(first + e, n) for e, n in enumerate(lengths)]
    return [
        write(folder / f"part-{at:03d}", payloads[at : at + per_shard], compression)
        for at in range(0, len(payloads), per_shard)
    ]


def dataset(folder, lengths, features=FEATURES, **options):
    return tio.TFRecordDataset(shards(folder, lengths), features, **options)


def zeros(value):
    return [zeros(item) for item in value] if isinstance(value, list) else type(value)()


def cut(episodes, windows=None, edge="repeat"):
    """Return the samples of whole episodes, which are plain dicts with a group "steps"."""
    windows, samples = windows or {}, []
    edges = edge if isinstance(edge, dict) else dict.fromkeys(windows, edge)

    def count(node):
        return count(next(filter(None, node.values()), [])) if isinstance(node, dict) else len(node)

    def pick(node, name, t, n, valid):
        if isinstance(node, dict):
            return {key: pick(value, f"{name}/{key}", t, n, valid) for key, value in node.items()}
        if name not in windows:
            return node[t]
        offsets = windows[name](t, n) if callable(windows[name]) else windows[name]
        valid[name] = [0 <= t + d < n for d in offsets]
        found = [node[min(max(t + d, 0), n - 1)] for d in offsets]
        is_zeroed = edges.get(name) == "zero"
        return [
            v if ok or not is_zeroed else zeros(v) for v, ok in zip(found, valid[name], strict=True)
        ]

    for e, whole in enumerate(episodes):
        for t in range(n := count(whole["steps"])):
            valid = {}
            steps = pick(whole["steps"], "steps", t, n, valid)
            if all(all(ok) for name, ok in valid.items() if edges.get(name) == "drop"):
                window = {"episode": e, "step": t, "length": n, "valid": valid}
                samples.append({**whole, "steps": steps, "window": window})
    return samples


def unbatched(batch):
    """Turn a batch into plain samples."""

    def row(node, i):
        return {k: row(v, i) for k, v in node.items()} if isinstance(node, dict) else node[i]

    batch = plain(batch)
    return [row(batch, i) for i in range(len(batch["window"]["step"]))]


def places(batches):
    """Return each sample's episode id and step."""
    return [
        pair
        for b in batches
        for pair in zip(b["id"].tolist(), b["window"]["step"].tolist(), strict=True)
    ]
