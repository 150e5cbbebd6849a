"""Live comparisons, with both libraries in one process."""

import importlib.util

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
