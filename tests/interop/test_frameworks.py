"""Runs the recipes in docs/distributed.md, as they stand there, on two ranks."""

import importlib.util

import pytest

from tests.data.test_distributed import check_epochs
from tests.support import numbered, torchrun
from tests.test_docs import DOCS, blocks

SETUP = """
import json, os, pathlib, torch, torchrec_io as tio
files, features, seen = "data", {"id": tio.Fixed("int64")}, [[], []]
model = torch.nn.Linear(1, 1)
def loss_of(model, batch):
    seen[sum(map(len, seen)) // 6].append(batch["id"].tolist())
    return model(batch["id"][:, None].float()).mean()
"""
SAVE = """
pathlib.Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_the_recipe_loses_and_doubles_nothing(tmp_path, monkeypatch, framework):
    if not importlib.util.find_spec(framework):
        pytest.skip("needs the interop extra")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (recipe,) = [code for code, _ in blocks(DOCS / "distributed.md") if f" {framework}" in code]
    (tmp_path / "job.py").write_text(SETUP + recipe + SAVE)
    numbered(tmp_path / "data", [300, 1, 40])
    torchrun(2, "job.py", cwd=tmp_path)
    check_epochs(tmp_path, 2, range(341))
