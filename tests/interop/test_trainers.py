"""Stops and resumes each trainer. Importing them is slow, so one process runs them all."""

import importlib.util
from pathlib import Path

import pytest

from tests.support import python, torchrun

JOB = Path(__file__).with_name("with_trainers.py")
TRAINERS = ["lightning", "accelerate", "transformers"]


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, TRAINERS)), reason="needs the interop extra"
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_no_trainer_loses_or_doubles_a_record(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = python(JOB, cwd=tmp_path) if ranks == 1 else torchrun(ranks, JOB, cwd=tmp_path)
    assert done.stdout.count("All is well.") == ranks


def test_importing_imports_no_trainer():
    script = "import sys, torchrec_io as tio; tio.Loader; print(*sys.modules)"
    assert not {*TRAINERS, "pytorch_lightning"} & set(python("-c", script).stdout.split())
