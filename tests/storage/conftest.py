import os

import pytest


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that retries would have waited."""
    waits = []
    monkeypatch.setattr("torchrec_io.storage.stores.failures.pause", waits.append)
    return waits


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def s3_options():
    """For moto's server, or for another on loopback whose port TORCHREC_IO_TEST_S3_PORT gives."""
    pytest.importorskip("s3fs")
    keys = {"key": "dummy-key", "secret": "dummy-secret"}
    if port := os.environ.get("TORCHREC_IO_TEST_S3_PORT"):
        yield {"endpoint_url": f"http://127.0.0.1:{port}", **keys}
        return
    moto = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield {"endpoint_url": "http://{}:{}".format(*moto.get_host_and_port()), **keys}
    moto.stop()
