import ast
import graphlib
import re

from tests.support import ROOT, numbered, python

LAYERS = ["errors", "codec", "storage", "records", "features", "plan", "data", "cli"]


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) + 1 - node.level]) if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


def test_imports_point_down_and_only_data_imports_torch():
    seen = set()
    for rank, layer in enumerate(LAYERS):
        allowed = set(LAYERS[: rank + 1]) - ({"data"} if layer == "cli" else set())
        for path in (ROOT / "torchrec_io").glob(f"{layer}/**/*.py" if rank else "errors.py"):
            for name in imports(path):
                assert name[0] != "torch" or layer == "data", path
                assert name[0] != "torchrec_io" or name[1] in allowed, (path, name)
                seen.add(name[0])
    assert {"torch", "torchrec_io"} <= seen


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        tuple(
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ): path
        for path in (ROOT / "torchrec_io").rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {
        module: {tuple(n) if tuple(n) in modules else tuple(n[:-1]) for n in imports(path)}
        - {module}
        for module, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(modules)


def test_one_file_has_every_private_part_of_torch():
    private = re.compile(r"\btorch[\w.]*(\._[a-zA-Z]| import .*\b_[a-z])|_shutdown_workers")
    users = [p.name for p in (ROOT / "torchrec_io").rglob("*.py") if private.search(p.read_text())]
    assert users == ["torch.py"]


def test_it_runs_without_the_extension_isal_or_posix(tmp_path):
    numbered(tmp_path, [3, 2], "GZIP")
    script = """import os, sys, torch, filelock
for module in ("torchrec_io.codec._native", "isal", "fcntl", "resource"):
    sys.modules[module] = None
for name in ("register_at_fork", "sched_getaffinity", "pread", "preadv", "getuid"):
    vars(os).pop(name, None)
sys.platform = "other"
import torchrec_io as tio
for dataset in (tio.TFRecordDataset(sys.argv[1]), tio.TFRecordStream(sys.argv[1])):
    print(tio.engine(), [batch["id"].values.tolist() for batch in tio.Loader(dataset, 4)])"""
    done = python("-c", script, tmp_path, env={"TORCHREC_IO_ENGINE": ""})
    assert done.stdout == "python [[0, 1, 2, 3], [4]]\n" * 2
    assert done.stderr.count("C extension is not available") == 1
