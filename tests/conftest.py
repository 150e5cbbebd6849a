import json
import multiprocessing
import os
import resource
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Tests hand closures to workers, which only a fork can do. Python 3.14 no longer forks by default.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_forkserver_preload(["torch"])

# No client may look for real credentials or a metadata server.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="3",
)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TORCHREC_IO_CACHE", str(folder))
    return folder


@pytest.fixture(params=["native", "python"])
def engine(request, monkeypatch):
    if request.param == "native":
        pytest.importorskip("torchrec_io.codec._native")
    monkeypatch.setenv("TORCHREC_IO_ENGINE", request.param)
    return request.param


@pytest.fixture
def few_files():
    """Allow 256 open files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def corpus():
    """A folder of files that other projects wrote, which is not ours to distribute."""
    if not os.environ.get("TORCHREC_IO_CORPUS"):
        pytest.skip("TORCHREC_IO_CORPUS is not set")
    return Path(os.environ["TORCHREC_IO_CORPUS"]).absolute()


@pytest.fixture
def corpus_files(corpus):
    entries = json.loads((corpus / "expected.json").read_text())
    return {corpus / entry["path"]: entry for entry in entries if "records" in entry}
