"""Runs the code in the README, the docs and the docstrings."""

import doctest
import inspect
import pathlib
import re
import shlex
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.images import encoded, noise
from tests.support import FIXTURES, ROOT, torchrun
from torchrec_io.cli import main

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(DOCS.glob("*.md"))]
PAGES.remove(DOCS / "api.md")  # Its examples run as the docstrings that they come from.
NAMES = {"tio": tio, "torch": torch, "DataLoader": DataLoader, "pathlib": pathlib}


def blocks(page, language="python"):
    """Return each block's code, and whether a comment says that another test runs it."""
    found = re.findall(
        rf"(<!-- tested .*? -->\n)?```{language}\n(.*?)```", page.read_text(), re.DOTALL
    )
    return [(code, bool(elsewhere)) for elsewhere, code in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """The files that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    features = {
        "image": tio.Raw("uint8", ("height", "width", 3)),
        "photo": tio.Image(),
        "label": tio.Fixed("int64"),
        "tokens": tio.VarLen("int64"),
    }
    for path, shard_size in (("train.tfrecord", None), ("data/train", 5)):
        with tio.TFRecordWriter(path, features, shard_size=shard_size) as writer:
            for n in range(10):
                image = torch.full((8, 8, 3), n)
                writer.write(
                    {
                        "image": image,
                        "photo": image.permute(2, 0, 1),
                        "label": n,
                        "tokens": range(n),
                    }
                )
    shutil.copytree(FIXTURES / "tfds/rlds", "robot")
    box = {"ymin": 0.25, "xmin": 0.0, "ymax": 0.75, "xmax": 0.5}
    scene = {f"image/object/bbox/{side}": value for side, value in box.items()}
    scene |= {"image/encoded": encoded(noise(6, 8, 3)), "image/object/class/label": 1}
    with tio.TFRecordWriter("scenes-train.tfrecord") as writer:
        writer.write(scene)


@pytest.mark.parametrize("name", tio.__all__)
def test_each_public_name_has_an_example_that_runs(name):
    assert ">>>" in inspect.getdoc(getattr(tio, name))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(getattr(tio, name), globs=NAMES):
        assert runner.run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_page_runs_and_its_links_lead_somewhere(page, capsys):
    namespace = {}
    for code, elsewhere in blocks(page):
        if not elsewhere:
            exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"meta"'), namespace)
    for code, _ in blocks(page, "console"):
        for command, output in re.findall(
            r"^\$ torchrec-io (.*)\n((?:[^$].*\n|\n)*)", code, re.MULTILINE
        ):
            capsys.readouterr()
            assert main(shlex.split(command)) == 0
            expected, found = output.strip(), capsys.readouterr().out.strip()
            assert doctest.OutputChecker().check_output(expected, found, doctest.ELLIPSIS), found
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (target, anchor)


def test_two_ranks_validate_and_write_each_record_once(tmp_path):
    code = [code for code, elsewhere in blocks(DOCS / "distributed.md") if not elsewhere]
    start = "import torch.distributed as dist; dist.init_process_group('gloo')"
    job = tmp_path / "job.py"
    job.write_text("\n".join([start, *code, "dist.destroy_process_group()"]))
    torchrun(2, job, cwd=tmp_path)
    features = {"origin": tio.Fixed("int64", 2), "label": tio.Fixed("int64")}
    written = tio.TFRecordDataset("predictions/part@2", features)
    found = sorted((*sample["origin"].tolist(), int(sample["label"])) for sample in written)
    assert found == [(*divmod(n, 5), n) for n in range(10)]
