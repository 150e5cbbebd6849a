"""Live comparisons, with both libraries in one process."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.support import FIXTURES, python

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_datasets"), reason="needs the interop extra"
)


def test_tensorflow_and_we_read_each_other(tmp_path):
    # In a process of its own, since TensorFlow's threads would make other tests' forks unsafe.
    assert python(FIXTURES.parent / "interop/with_tensorflow.py", tmp_path).stdout.endswith(
        "agree\n"
    )


def test_steps_are_windows_of_the_episodes_that_tfds_reads(tmp_path):
    corpus = os.environ.get("TORCHREC_IO_CORPUS")
    real = [Path(corpus, "octo-models__octo/bridge_dataset/1.0.0")] if corpus else []
    script = FIXTURES.parent / "interop/steps_with_tfds.py"
    assert python(script, tmp_path, *real).stdout.endswith("agree\n")
