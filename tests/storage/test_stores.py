"""The real gcsfs, HfFileSystem, s3fs and aiohttp, against imitations on loopback."""

import gzip
import hashlib
import os
import pickle
import shutil
import traceback
from datetime import datetime

import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.storage import imitations
from tests.storage.servers import Handler, serve
from tests.support import FIXTURES, ID, ids, numbered, plain, write
from torchrec_io.storage.discovery.patterns import locate
from torchrec_io.storage.stores.s3 import S3

pytest.importorskip("aiohttp")
ALL = list(range(100))
STORES = {
    "gs": ("gcsfs", imitations.Gcs),
    "hf": ("huggingface_hub", imitations.Hub),
    "s3": ("s3fs", imitations.S3),
    "http": ("aiohttp", Handler),
}


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture(params=STORES)
def store(request, tmp_path, monkeypatch):
    """A server of `tmp_path`, with the `root` URL and the `options` that lead there."""
    client, handler = STORES[request.param]
    pytest.importorskip(client)
    if request.param == "hf":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    numbered(tmp_path / "data", [60, 0, 40])
    with serve(tmp_path, handler) as server:
        server.root, options = {
            "gs": ("gs://bucket", {"token": "anon", "endpoint_url": server.url}),
            "hf": ("hf://datasets/owner/repo", {"token": "hf_dummy", "endpoint": server.url}),
            "s3": ("s3://bucket", {"key": "dummy", "secret": "dummy", "endpoint_url": server.url}),
            "http": (server.url, {}),
        }[request.param]
        server.options, server.handler = {"storage_options": options}, handler
        yield server


@on("gs", "hf")
def test_it_works_in_forked_workers_and_after_pickling(store):
    dataset = tio.TFRecordDataset(f"{store.root}/data/part-*", ID, **store.options)
    stream = tio.TFRecordStream(f"{store.root}/data", ID, shuffle=True, **store.options)
    for each in dataset, stream:
        loader = DataLoader(each, 32, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert sorted(ids(loader)) == sorted(ids(pickle.loads(pickle.dumps(each)))) == ALL


@on("gs")
def test_gcs_is_read_without_grpc(store):
    # Only an https endpoint makes the default class open its channel.
    fs = locate(store.root, store.options["storage_options"]).store.fs
    assert type(fs).__module__ == "gcsfs.core"


def test_a_range_costs_its_own_bytes_and_goes_on_after_faults(store, tmp_path, waits):
    payloads = [bytes([n]) * 100_000 for n in range(20)]
    write(tmp_path / "large", payloads)
    dataset = tio.TFRecordDataset(f"{store.root}/large", bytes, **store.options)
    store.sent = 0
    assert dataset[[3, 11]] == [payloads[3], payloads[11]]
    assert store.sent == 2 * 100_016
    store.refusals, store.drop_after = [(503, {"Retry-After": 2})], 30_000
    assert dataset[5] == payloads[5]
    assert 2 <= waits[0] < 3


@on("gs", "hf", "s3")
def test_only_other_content_is_a_change(store, tmp_path):
    path = write(tmp_path / "one/file", [b"old"])
    dataset = tio.TFRecordDataset(f"{store.root}/one", bytes, **store.options)
    os.utime(path, (1, 1))
    assert dataset[0] == b"old"
    write(path, [b"new"])
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        dataset[0]
    assert tio.TFRecordDataset(f"{store.root}/one", bytes, **store.options)[0] == b"new"


def test_the_version_that_indexes_store_is_a_hash_of_the_stores_own_tag(store, tmp_path):
    path = tmp_path / "data/part-00000"
    digest = imitations.digest(path)
    tags = {"gs": digest, "hf": digest, "s3": f'"{digest}"', "http": f'"{path.stat().st_mtime_ns}"'}
    expected = hashlib.sha256(tags[store.root.partition(":")[0]].encode()).digest()[:7]
    folder = locate(f"{store.root}/data", store.options["storage_options"])
    for location in folder / path.name, folder.children()[0]:
        assert location.open().version == int.from_bytes(expected)


@pytest.mark.parametrize("status", [404, 403])
def test_shards_are_found_by_name_without_a_listing(store, tmp_path, status):
    shutil.copytree(FIXTURES / "tfds/label/1.0.0", tmp_path / "set")
    (tmp_path / "set/label.labels.txt").unlink()
    expected = plain(tio.TFRecordDataset.from_tfds(tmp_path / "set", "train")[:])
    store.missing_status = status
    folder = f"{store.root}/set"
    assert plain(tio.TFRecordDataset.from_tfds(folder, "train", **store.options)[:]) == expected
    counted = tio.TFRecordDataset(f"{folder}/label-train.tfrecord@1", bytes, **store.options)
    assert counted[:] == tio.TFRecordDataset(tmp_path / "set", bytes)[:]


@on("gs", "s3", "http")
def test_a_refusal_says_what_it_may_mean(store):
    store.missing_status = 403
    with pytest.raises(PermissionError, match="a file that it lacks"):
        tio.TFRecordStream(f"{store.root}/data/nothing", **store.options)
    if not store.root.startswith("http"):
        with pytest.raises(PermissionError, match="use name@N"):
            tio.TFRecordStream(f"{store.root}/data/*", **store.options)


def s3_error(code, message="No."):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def gcs_error(status, message):
    return status, (), {"error": {"code": status, "message": message}}


@pytest.mark.parametrize("files", ["part-00000", "part-*"])
def test_a_refusal_carries_the_stores_reason(store, files, waits):
    why = "The bill is unpaid"
    refusal = {
        "gs": gcs_error(403, why),
        "hf": (403, {"X-Error-Message": why}),
        "s3": (403, (), s3_error("AccountProblem", why)),
        "http": (403, {"Content-Encoding": "gzip"}, gzip.compress(why.encode())),
    }[store.root.partition(":")[0]]
    dataset = tio.TFRecordDataset(f"{store.root}/data/{files}", ID, **store.options)
    store.refusals = [refusal] * 100
    with pytest.raises(PermissionError, match=why):
        dataset[0]
    with pytest.raises(PermissionError, match=why):
        tio.TFRecordDataset(f"{store.root}/data/{files}", ID, **store.options)
    assert not waits


@pytest.mark.parametrize(
    ("store", "refusal"),
    [
        ("gs", gcs_error(401, "Invalid Credentials")),
        ("gs", gcs_error(501, "Not now")),
        ("gs", (200, {"Content-Length": "garbled"})),
        ("hf", (408,)),
        ("s3", (400, (), s3_error("ThrottlingException"))),
        ("s3", (400, (), s3_error("RequestTimeout"))),
        ("s3", (403, (), s3_error("RequestLimitExceeded"))),
        ("s3", (400, (), s3_error("Busy", "Please reduce your request rate."))),
    ],
    indirect=["store"],
)
def test_what_the_stores_own_client_retries_is_retried(store, refusal, waits):
    dataset = tio.TFRecordDataset(f"{store.root}/data/part-00000", ID, **store.options)
    store.refusals = [refusal]
    assert ids([dataset[[9]]]) == [9]
    assert len(waits) == 1


@pytest.mark.parametrize(
    ("store", "refusal"),
    [
        ("gs", gcs_error(401, "Anonymous caller does not have access")),
        ("s3", (403, (), s3_error("AccessDenied", "No access to bucket/Throttling"))),
    ],
    indirect=["store"],
)
def test_a_refusal_that_resembles_an_outage_is_not_retried(store, refusal):
    dataset = tio.TFRecordDataset(f"{store.root}/data/part-00000", ID, **store.options)
    store.refusals = [refusal]
    with pytest.raises(PermissionError):
        dataset[9]


@on("gs")
@pytest.mark.filterwarnings("ignore:.*Trying again")
def test_a_token_that_cannot_be_refreshed_is_an_outage(store, waits):
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError

    class Token(Credentials):
        failures = 0

        def refresh(self, request):  # It expires at once, so every request refreshes it.
            self.token, self.expiry = "dummy", datetime(2000, 1, 1)
            if self.failures:
                self.failures -= 1
                raise RefreshError("invalid_grant: Revoked", {"id_token": "hunter2"})

    url, token = f"{store.root}/data/part-00000", Token()
    options = {"token": token, "endpoint_url": store.url, "project": "p"}
    dataset = tio.TFRecordDataset(url, ID, storage_options=options)
    token.failures = 20
    assert ids([dataset[[9]]]) == [9]
    assert sum(waits) > 120
    waits.clear()
    token.failures = 1000
    with pytest.raises(PermissionError, match=r"after 30 seconds.*Revoked") as caught:
        tio.TFRecordDataset(url, ID, storage_options=options)
    assert "hunter2" not in str(caught.value)


@on("s3")
def test_a_listing_that_is_not_xml_is_asked_for_again(store):
    store.refusals = [(200, (), b"<ListBucket")]
    assert ids(tio.TFRecordStream(f"{store.root}/data/part-*", ID, **store.options)) == ALL


@on("s3")
def test_a_worker_retries_credentials_that_it_cannot_get(store, monkeypatch):
    from botocore.exceptions import CredentialRetrievalError

    dataset = tio.TFRecordDataset(f"{store.root}/data/part-00000", ID, **store.options)
    connect, errors = S3.connect, [CredentialRetrievalError(provider="role", error_msg="Busy")]

    def flaky(self, options):
        if errors:
            raise errors.pop()
        return connect(self, options)

    monkeypatch.setattr(S3, "connect", flaky)
    assert ids([pickle.loads(pickle.dumps(dataset))[[9]]]) == [9]
    assert not errors


@on("gs", "hf")
def test_the_root_is_a_folder(store, tmp_path):
    write(tmp_path / "file", [b"record"])
    assert list(tio.TFRecordStream(store.root, bytes, **store.options)) == [b"record"]


@on("gs")
def test_gzip_encoded_objects_are_read(store, tmp_path):
    shutil.copytree(FIXTURES / "tfds/label/1.0.0", tmp_path / "set")
    expected = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/label", "train")
    for path in (tmp_path / "set").iterdir():
        path.write_bytes(gzip.compress(path.read_bytes()))
    found = tio.TFRecordDataset.from_tfds(f"{store.root}/set", "train", **store.options)
    assert (plain(found[:]), found.class_names) == (plain(expected[:]), expected.class_names)


@on("hf")
def test_the_hub_is_asked_again_only_when_its_link_expires(store):
    dataset = tio.TFRecordDataset(f"{store.root}/data/part-00000", ID, **store.options)
    store.requests.clear()
    for store.signature in 0, 0, 1, 1:
        assert ids([dataset[[9]]]) == [9]
    assert store.requests.count(("resolve", None)) == 1


@on("hf")
def test_concurrent_ranges_of_a_file_share_one_link(store, tmp_path):
    payloads = [bytes([n]) * 100_000 for n in range(16)]
    write(tmp_path / "large", payloads)
    dataset = tio.TFRecordDataset(f"{store.root}/large", bytes, **store.options)
    store.latency = 0.02  # So that the requests overlap.
    for store.signature, each in enumerate([dataset, pickle.loads(pickle.dumps(dataset))], 1):
        store.requests.clear()
        assert each[0::2] + each[1::2] == payloads[0::2] + payloads[1::2]
        assert store.requests.count(("resolve", None)) == 1


@on("hf")
def test_a_moved_repository_is_followed_and_its_cdn_gets_no_token(store, tmp_path, monkeypatch):
    route, tokens = imitations.Hub.route, set()

    def moved(self, path):
        if "/repo/resolve/" in path:
            return self.reply(307, {"Location": path.replace("/repo/", "/renamed/")})
        if self.server is cdn:
            tokens.add(self.headers.get("Authorization"))
        return route(self, path)

    monkeypatch.setattr(imitations.Hub, "route", moved)
    with serve(tmp_path, imitations.Hub) as cdn:
        store.cdn = cdn.url
        dataset = tio.TFRecordDataset(f"{store.root}/data/part-00000", ID, **store.options)
        assert ids([dataset[[9]], dataset[[50]]]) == [9, 50]
    assert store.requests.count(("resolve", None)) == 1
    assert tokens == {None}


@on("hf")
def test_a_change_is_noticed_in_a_file_that_the_hub_serves_itself(store, tmp_path, monkeypatch):
    route, path = imitations.Hub.route, write(tmp_path / "file", [b"old"])

    def direct(self, url):
        if "/resolve/" not in url:
            return route(self, url)
        return self.send_file(path, {"ETag": f'W/"{imitations.digest(path)}"'})

    monkeypatch.setattr(imitations.Hub, "route", direct)
    dataset = tio.TFRecordDataset(f"{store.root}/file", bytes, **store.options)
    assert dataset[0] == b"old"
    write(path, [b"new"])
    with pytest.raises(tio.CorruptRecordError, match="has changed") as caught:
        dataset[0]
    assert "UnknownVersion" not in "".join(traceback.format_exception(caught.value))


@on("gs", "s3", "http")
def test_proxy_variables_are_honoured(store, tmp_path, monkeypatch):
    # The imitations answer a proxy's requests too, so this leaves the origin with nothing to do.
    class Proxy(store.handler):
        def translate_path(self, path):
            return super().translate_path(path.removeprefix(store.url))

    with serve(tmp_path, Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        stream = tio.TFRecordStream(f"{store.root}/data/part-00000", ID, **store.options)
        assert ids(stream) == ALL[:60]
    assert proxy.requests and not store.requests
