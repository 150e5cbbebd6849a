import io
import json
import re
import runpy
import shutil
import sys

import PIL.Image
import pytest
import torch

from tests.support import FIXTURES, ROOT, example, floats, ints, python, strings, torchrun, write

EXAMPLES = ROOT / "examples"
OUTPUTS = {
    "raw_images": ["0 [1300, 1920, 3]", "1 [480, 640, 3]", "[3, 1300, 1920]"],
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


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run an example in this process, which spares importing torch each time."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_masks_keep_their_ids_and_stay_on_their_images(run):
    lines = run("segmentation.py").splitlines()
    shapes_and_ids = [line.rpartition(" ")[0] for line in lines]
    assert shapes_and_ids == ["[4, 3, 256, 256] [4, 256, 256] [0, 1, 2]"] * 3
    assert min(numbers(" ".join(lines))) > 0.97  # Other boxes would agree on about a third.


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums are not repeatable")
def test_imagenet_learns_and_resumes_exactly(run, tmp_path):
    script, files = ["imagenet.py", "--size", 32], ["train.*", "validation.*"]
    unbroken = run(*script)
    assert len(unbroken.splitlines()) == 3
    assert numbers(unbroken)[-1] > 95
    (tmp_path / "imagenet.pt").unlink()
    first = run(*script, *files, "--stop-after", 17)
    assert len(first.splitlines()) == 1
    assert first + run(*script, *files) == unbroken


def test_imagenet_takes_other_keys_and_outlasts_a_broken_image(run, tmp_path):
    PIL.Image.new("RGB", (40, 30)).save(out := io.BytesIO(), "JPEG")
    images = [out.getvalue()] * 7 + [out.getvalue()[:-20]]
    write(tmp_path / "own", [example(x=strings(image), y=ints(1)) for image in images])
    options = ["--image", "x", "--label", "y", "--size", 32, "--batch-size", 4, "--epochs", 1]
    with pytest.warns(UserWarning, match="own, record 7"):
        output = run("imagenet.py", "own", "own", *options)
    assert output.startswith("epoch 0: loss") and " of 7 images " in output


def test_a_detector_finds_its_boxes_in_the_stored_images(run):
    assert numbers(run("detection.py", "--epochs", 5))[-1] > 0.5  # Unmoved boxes score about 0.1.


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


def test_a_policy_on_two_robots_resumes_where_it_stopped(tmp_path, capsys, monkeypatch):
    # The other robot has more joints, and no camera.
    other = shutil.copytree(FIXTURES / "tfds/rlds", tmp_path / "other") / "1.0.0"
    schema = json.loads((other / "features.json").read_text())
    steps = schema["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]
    steps["features"]["action"]["tensor"]["shape"]["dimensions"] = ["3"]
    observation = steps["features"]["observation"]["featuresDict"]
    observation["features"] = {"joints": steps["features"]["action"]}
    (other / "features.json").write_text(json.dumps(schema))
    values = floats(*range(15))
    episode = example({"steps/action": values, "steps/observation/joints": values})
    write(other / "rlds-train.tfrecord-00000-of-00001", [episode] * 3)

    def losses(*options):
        folders = [FIXTURES / "tfds/rlds", other]
        arguments = [*folders, "--weights=2,1", "--observation=state,joints", "--batch-size=8"]
        monkeypatch.setattr(sys, "argv", ["rlds_policy.py", *map(str, [*arguments, *options])])
        runpy.run_path(str(EXAMPLES / "rlds_policy.py"), run_name="__main__")
        return numbers(capsys.readouterr().out)

    checkpoint = "--checkpoint", tmp_path / "policy.pt"
    resumed = losses("--epochs", 2, *checkpoint) + losses("--epochs", 5, *checkpoint)
    assert resumed == losses("--epochs", 5) and resumed[4] < resumed[0]


def test_a_policy_joins_the_parts_of_an_action_that_is_a_dict(run, tmp_path):
    robot = shutil.copytree(FIXTURES / "tfds/rlds", tmp_path / "robot") / "1.0.0"
    schema = json.loads((robot / "features.json").read_text())
    group = schema["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    steps = group["featuresDict"]["features"]
    for name, parts in {
        "observation": {"state": steps["action"]},
        "action": {"world_vector": steps["action"], "terminate": steps["is_last"]},
    }.items():
        steps[name] = group | {"featuresDict": {"features": parts}}
    (robot / "features.json").write_text(json.dumps(schema))
    stored = {"action/world_vector": floats(5, 7, 5, 7), "action/terminate": ints(0, 1)}
    stored["observation/state"] = floats(0, 1, 2, 3)
    episode = example({f"steps/{name}": value for name, value in stored.items()})
    write(robot / "rlds-train.tfrecord-00000-of-00001", [episode] * 3)
    losses = numbers(run("rlds_policy.py", robot, "--epochs", 30, "--checkpoint", "policy.pt"))
    assert losses[-1] < losses[0] / 2
    assert torch.load("policy.pt")["bounds"][0]["action"].tolist() == [[0, 5, 7], [1, 5, 7]]


def test_a_recogniser_learns_to_spell_its_tones(run):
    assert numbers(run("speech.py"))[-1] > 90


def test_clips_tell_which_way_the_stripes_drift(run):
    assert numbers(run("video.py"))[-1] > 90  # Single frames would give 50.


def test_ddp_resumed_on_three_ranks_ends_where_two_would(tmp_path):
    unbroken = torchrun(2, EXAMPLES / "ddp.py", cwd=tmp_path).stdout
    (tmp_path / "ddp.pt").unlink()
    assert "13 steps" in torchrun(2, EXAMPLES / "ddp.py", "--stop-after", 13, cwd=tmp_path).stdout
    resumed = torchrun(3, EXAMPLES / "ddp.py", cwd=tmp_path).stdout
    assert "27 steps" in resumed
    assert numbers(resumed) == pytest.approx(numbers(unbroken), abs=2e-4)
    assert len(numbers(resumed)) == 3


def test_a_language_model_resumed_on_another_number_of_ranks_learns_the_same(run, tmp_path):
    whole = numbers(run("language_model.py"))
    assert len(whole) == 3 and whole[1] < whole[0] < 3  # By chance it would be over 5.
    (tmp_path / "language_model.pt").unlink()
    first = run("language_model.py", "--stop-after", 20)
    rest = torchrun(2, EXAMPLES / "language_model.py", cwd=tmp_path).stdout
    assert numbers(first + rest) == pytest.approx(whole, abs=0.01)


def test_the_language_models_attention_stays_inside_a_document():
    model = runpy.run_path(str(EXAMPLES / "language_model.py"))["Model"]()
    ids = {"segment_ids": [[1, 1, 2, 2]] * 2, "position_ids": [[0, 1, 0, 1]] * 2}
    batch = ids | {"input_ids": [[5, 6, 7, 8], [9, 6, 7, 8]]}
    one, other = model({name: torch.tensor(value) for name, value in batch.items()})
    assert torch.allclose(one[2:], other[2:]) and not torch.allclose(one[1], other[1])
