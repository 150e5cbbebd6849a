"""Runs the docs' recipe for a 2 x 2 mesh, saving what each rank saw. test_mesh.py launches it."""

import json
import os
import re
from contextlib import chdir, suppress
from pathlib import Path

import torch
import torch.distributed as dist

import torchrec_io as tio
from tests.support import ID
from tests.test_docs import DOCS, blocks

FILES, PAGE = Path("data").absolute(), DOCS / "distributed.md"


class Stop(Exception):
    pass


def run(code, folder, stop_after=None):
    """Return the ids of each batch that was trained on, and the first layer's weights."""
    seen = []

    def loss_of(model, batch):
        if len(seen) == stop_after:
            raise Stop
        seen.append(batch["id"].tolist())
        return model(batch["id"][:, None].float()).square().mean()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    names = {"os": os, "torch": torch, "tio": tio, "files": FILES, "features": ID, "ranks": 4}
    Path(folder).mkdir(exist_ok=True)
    with chdir(folder), suppress(Stop):
        exec(code, names | {"model": model, "loss_of": loss_of, "device": "cpu"})
    return {"seen": seen, "weights": model[0].weight.full_tensor().tolist()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    (streamed,) = (code for code, _ in blocks(PAGE) if "init_device_mesh" in code)
    (map_style,) = re.findall(r"`(tio\.Loader\(.*\*\*share.*)`", PAGE.read_text())
    recipes = {"stream": streamed, "dataset": re.sub(r"tio\.Loader\(.*", map_style, streamed)}
    # An epoch has three steps. The stops are within the first, at its end, and within the second.
    runs = {
        kind: [run(code, f"whole-{kind}"), *(run(code, kind, stop) for stop in (1, 2, 1, None))]
        for kind, code in recipes.items()
    }
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(runs))
    dist.barrier()
    dist.destroy_process_group()
