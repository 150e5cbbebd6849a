import re

import PIL.Image
import pytest

from tests.support import FIXTURES, ROOT, python, torchrun

EXAMPLES = ROOT / "examples"
OUTPUTS = {
    "raw_images": ["0 [1300, 1920, 3]", "1 [480, 640, 3]", "[3, 1300, 1920]"],
    "segmentation": ["torch.float32 [4, 256, 256, 3] [4, 256, 256, 3]"] * 3,
    "tf_data_pipeline": [
        "{'price': Fixed('float32'), 'clicks': VarLen('int64'), 'tags': VarLen('int64')}",
        "[0.0, 4.0, 1.0, 5.0] [[], [0], [0], [0, 1]]",
        "[[2, 3], [0, 0]]",
        "[2.0, 6.0, 3.0, 7.0] [[0, 1], [], [], [0]]",
        "[[2, 3], [0, 0]]",
    ],
    "spectrograms": ["[32, 201, 21] [32, 201, 22]"] * 2,
    "swap_dataset": ["512 ['x', 'y']", "[1.0, -2.0, 3.0]"],
}


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_job_prints_what_it_should(tmp_path, name):
    assert python(EXAMPLES / f"{name}.py", cwd=tmp_path).stdout.splitlines() == OUTPUTS[name]
    if name == "raw_images":
        assert PIL.Image.open(tmp_path / "array.png").getpixel((639, 0)) == (0, 255, 255)


def test_training_learns_its_own_data():
    assert numbers(python(EXAMPLES / "train.py").stdout)[-1] > 95


def test_training_takes_the_users_files(corpus):
    options = ["--input", "image_floats", "--label", "image_class"]
    done = python(EXAMPLES / "train.py", corpus / "tensorflow__tfx/mnist.tfrecord", *options)
    assert numbers(done.stdout)[-1] > 75


def test_embedding_bags_learn_from_hashed_strings(tmp_path):
    assert numbers(python(EXAMPLES / "embedding_bags.py", cwd=tmp_path).stdout)[-1] > 99


def test_a_policy_learns_from_rlds_steps():
    losses = numbers(
        python(EXAMPLES / "rlds_policy.py", FIXTURES / "tfds/rlds", "--epochs", 100).stdout
    )
    assert losses[-1] < losses[0] / 2


def test_ddp_resumed_on_three_ranks_ends_where_two_would(tmp_path):
    unbroken = torchrun(2, EXAMPLES / "ddp.py", cwd=tmp_path).stdout
    (tmp_path / "checkpoint.pt").unlink()
    assert "13 steps" in torchrun(2, EXAMPLES / "ddp.py", "--stop-after", 13, cwd=tmp_path).stdout
    resumed = torchrun(3, EXAMPLES / "ddp.py", cwd=tmp_path).stdout
    assert "27 steps" in resumed
    assert numbers(resumed) == pytest.approx(numbers(unbroken), abs=2e-4)
    assert len(numbers(resumed)) == 3
