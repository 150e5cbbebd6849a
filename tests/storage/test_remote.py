import json
import os
import shutil
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from email.utils import formatdate
from itertools import count
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.storage.servers import Handler, serve
from tests.support import FIXTURES, ID, ids, numbered, write
from torchrec_io.records.scanner import Scanner
from torchrec_io.storage import threads
from torchrec_io.storage.stores import base

pytest.importorskip("aiohttp")
SIZES, ALL = [150, 0, 90], list(range(240))


@pytest.fixture
def server(tmp_path):
    numbered(tmp_path / "data", SIZES)
    with serve(tmp_path) as server:
        yield server


@pytest.fixture
def upload(s3_options):
    def upload(folder):
        fs, bucket = fsspec.filesystem("s3", **s3_options), f"b{os.urandom(4).hex()}"
        fs.mkdir(bucket)
        fs.put(f"{folder}/", f"{bucket}/my data/", recursive=True)
        return f"s3://{bucket}/my data"

    return upload


def check_both_datasets(files, context="fork", **options):
    workers = {"num_workers": 2, "multiprocessing_context": context}
    dataset = tio.TFRecordDataset(files, ID, **options)
    assert sorted(ids(DataLoader(dataset, 32, shuffle=True, **workers))) == ALL
    stream = tio.TFRecordStream(files, ID, shuffle=True, **options)
    assert sorted(ids(DataLoader(stream, 32, **workers))) == ALL


@pytest.mark.parametrize(("kind", "context"), [(None, "fork"), ("GZIP", "forkserver")])
def test_s3_works_with_two_workers(tmp_path, upload, s3_options, kind, context):
    numbered(tmp_path, SIZES, kind)
    check_both_datasets(f"{upload(tmp_path)}/part-*", context, storage_options=s3_options)


def test_an_index_is_built_into_a_bucket_and_found_there(tmp_path, upload, s3_options, monkeypatch):
    numbered(tmp_path, SIZES)
    url, options = upload(tmp_path), {"storage_options": s3_options}
    assert tio.build_index(url, **options)[0] == f"{url}/.torchrec_io/part-00000.index"
    monkeypatch.delattr(Scanner, "skip")
    assert len(tio.TFRecordStream(url, ID, **options)) == 240
    assert ids([tio.TFRecordDataset(url, ID, **options)[[200, 3]]]) == [200, 3]
    with pytest.raises(FileNotFoundError):
        tio.TFRecordDataset(f"{url}/nothing*", **options)


def test_a_tfds_folder_is_read_from_a_bucket(upload, s3_options):
    url = upload(FIXTURES / "tfds/splits")
    dataset = tio.TFRecordDataset.from_tfds(url, "train[10:14]", storage_options=s3_options)
    assert ids(dataset) == ids(
        tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/splits", "train[10:14]")
    )


@pytest.mark.filterwarnings("ignore:The server")
@pytest.mark.parametrize(
    "faults",
    [{}, {"drop_after": 700}, {"fail_every": 4}, {"ignores_range": True, "fail_every": 5}],
    ids=str,
)
def test_http_works_with_two_workers_whatever_the_server_does(server, faults):
    vars(server).update(faults)
    check_both_datasets([f"{server.url}/data/part-{n:05d}" for n in range(3)])


def test_an_http_folder_or_glob_is_listed(server):
    for files in ("data", "data/", "data/part-*"):
        assert ids(tio.TFRecordStream(f"{server.url}/{files}", ID)) == ALL


def test_a_dropped_connection_goes_on_from_its_last_byte(server, tmp_path):
    stream = tio.TFRecordStream(f"{server.url}/data/part-00000", ID)
    server.drop_after = 2000
    assert ids(stream) == ALL[:150]
    size = (tmp_path / "data/part-00000").stat().st_size
    starts = [start for name, start in server.requests if name == "part-00000" and start]
    assert starts == list(range(2000, size, 2000))


def test_an_outage_is_waited_out_for_ten_minutes_with_a_warning(server, waits):
    dataset = tio.TFRecordDataset(f"{server.url}/data/part-00000", ID)
    server.refusals = [(503,)] * 20
    with pytest.warns(UserWarning, match="answers 503.*10 minutes"):
        assert ids([dataset[[7]]]) == [7]
    assert 120 < sum(waits) < 600
    waits.clear()
    server.fail_every = 1
    with pytest.raises(ConnectionError, match=r"Gave up.*600 seconds.*503"), pytest.warns():
        dataset[7]
    assert sum(waits) == pytest.approx(600, abs=1)


@pytest.mark.filterwarnings("ignore:.*Trying again")
def test_a_rate_limit_is_obeyed_however_it_is_stated(server, waits):
    dataset = tio.TFRecordDataset(f"{server.url}/data/part-00000", ID)
    date = formatdate(time.time() + 200, usegmt=True)
    for headers in {"Retry-After": date}, {"Retry-After": 200}, {"RateLimit": '"a";r=0;t=200'}:
        server.refusals = [(429, headers)]
        assert ids([dataset[[7]]]) == [7]
        assert 190 < waits.pop() < 201 and not waits
    server.refusals = [(429, {"Retry-After": 7200})]
    with pytest.raises(ConnectionError, match="asks for 7,200 more"):
        dataset[7]
    assert not waits


def test_a_server_that_never_answered_is_given_up_on_soon(tmp_path, waits):
    with serve(tmp_path) as gone:
        pass
    with pytest.raises(ConnectionError, match="Gave up"):
        tio.TFRecordStream(f"{gone.url}/file")
    assert sum(waits) < 4


def test_a_failure_ends_the_waits_of_the_other_threads():
    all_have_begun, interrupted = threading.Barrier(3, timeout=60), []

    def wait(seconds):
        all_have_begun.wait()
        try:
            threads.pause(seconds)
        except InterruptedError:
            interrupted.append(seconds)

    def work(number):
        if number == 0:
            all_have_begun.wait()
            raise ZeroDivisionError
        threads.in_threads(wait, [30, 30], 2)

    with pytest.raises(ZeroDivisionError):
        threads.in_threads(work, [0, 1], 2)
    assert interrupted == [30, 30]


def test_a_signed_url_goes_out_as_it_was_given(tmp_path):
    signed = "/my%20data/a%7Eb?type=text%2Fplain&who=a%40b&sig=x%2By"

    class Signed(Handler):
        def answer(self):
            if self.path == "/link":
                return self.reply(302, {"Location": signed})
            return super().answer() if self.path == signed else self.reply(403)

    write(tmp_path / "my data/a~b", [b"record"])
    with serve(tmp_path, Signed) as server:
        for path in signed, signed.replace("%20", " "), "/link":
            assert tio.TFRecordDataset(server.url + path, bytes)[0] == b"record"


def test_other_tags_for_the_same_content_are_no_change(tmp_path):
    turn = count()

    class Mirrored(Handler):
        def answer(self):
            if self.path == "/moving":
                return self.reply(302, {"Location": f"/site{next(turn) % 3}{self.server.release}"})
            tag = "W/" * (next(turn) % 2) + '"a"' if self.path == "/weak" else f'"{self.path}"'
            if "." in self.path:
                return self.reply(404)
            path = Path(self.directory, "new" if "new" in self.path else "old")
            return self.send_file(path, {"ETag": tag}, "*" if self.path == "/unsized" else None)

    for name in "old", "new":
        write(tmp_path / name, [name.encode() * 500] * 3)
    with serve(tmp_path, Mirrored) as server:
        server.release = "old"
        for path in "/weak", "/unsized", "/moving":
            dataset = tio.TFRecordDataset(server.url + path, bytes)
            assert [dataset[n] for n in range(3)] == [b"old" * 500] * 3
        server.release = "new"
        with pytest.raises(tio.CorruptRecordError, match="has changed"):
            dataset[0]


def test_a_time_is_the_same_in_any_type():
    store, entry = base.Store("memory://", None), {"type": "file", "size": 1}
    listed = store.parse_info(entry | {"mtime": 86400})
    looked = store.parse_info(entry | {"etag": "x", "mtime": datetime(1970, 1, 2, tzinfo=UTC)})
    assert looked.has_content_of(listed)
    assert not store.parse_info(entry | {"mtime": 86401}).has_content_of(listed)


@pytest.mark.parametrize("tag", ['"0x8D1"', 'W/"0x8D1"'])
def test_an_etag_is_the_same_in_a_listing_that_leaves_out_its_quotes(tmp_path, monkeypatch, tag):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{url}/file", write(tmp_path / "file", [b"a"]).read_bytes())
    ls, info = MemoryFileSystem.ls, MemoryFileSystem.info
    monkeypatch.setattr(  # As in adlfs before 2026.5.
        MemoryFileSystem, "ls", lambda *a, **k: [e | {"etag": "0x8D1"} for e in ls(*a, **k)]
    )
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *a, **k: info(*a, **k) | {"etag": tag})
    monkeypatch.setattr("torchrec_io.storage.remote._RECHECK_SECONDS", 0)
    dataset = tio.TFRecordDataset(url, bytes)
    assert dataset[0] == b"a"
    tag = '"0x8D2"'
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        dataset[0]


def test_an_etag_is_the_same_in_a_response_that_leaves_out_its_quotes(tmp_path):
    class Tagged(Handler):
        def send_file(self, path, headers):
            return super().send_file(path, {"ETag": self.server.tag})

    write(tmp_path / "file", [b"record"])
    with serve(tmp_path, Tagged) as server:
        server.tag = '"a"'
        dataset = tio.TFRecordDataset(f"{server.url}/file", bytes)
        server.tag = "a"
        assert dataset[0] == b"record"


def test_a_shuffled_stream_shows_its_first_buffer_filling(server, tmp_path, monkeypatch, capsys):
    def order(files):
        return ids(tio.TFRecordStream(files, ID, shuffle=True, buffer_size=50))

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True, raising=False)
    server.latency = 0.2
    assert order(f"{server.url}/data/part-00000") == order(tmp_path / "data/part-00000")
    assert "Filling the shuffle buffer" in capsys.readouterr().err


@pytest.mark.parametrize("rank", [{}, {"rank": 1, "world_size": 5}], ids=str)
def test_large_records_give_a_first_batch_before_their_buffer_is_downloaded(server, tmp_path, rank):
    for shard in range(3):
        sizes = range(2**20, 2**20 + 12)
        write(tmp_path / f"large/{shard}", [bytes([20 * shard + n % 16]) * n for n in sizes])
    tio.build_index(tmp_path / "large")
    options = {"shuffle": True, "buffer_size": 24, "batch_size": 2, **rank}
    expected = list(tio.TFRecordStream(tmp_path / "large", bytes, **options))
    urls = [f"{server.url}/large/{shard}" for shard in range(3)]
    batches = iter(tio.TFRecordStream(urls, bytes, **options))
    found = [next(batches)]
    assert server.sent < 2.1 * 2**20
    state = batches.state_dict()
    assert bool([*found, *batches] == expected)  # A diff of these would take minutes.
    batches = iter(tio.TFRecordStream(urls, bytes, **options))
    batches.load_state_dict(state)
    assert bool(list(batches) == expected[1:])


def test_neighbours_share_a_request_and_a_prebuilt_index_saves_the_scan(
    server, tmp_path, monkeypatch
):
    payloads = [bytes([n]) * 50_000 for n in range(20)]
    tio.build_index(write(tmp_path / "large", payloads))
    monkeypatch.delattr(Scanner, "skip")
    dataset = tio.TFRecordDataset(f"{server.url}/large", bytes)
    server.requests.clear()
    assert dataset[[15, 2, 1, 4, 2]] == [payloads[n] for n in (15, 2, 1, 4, 2)]
    assert sorted(start for _, start in server.requests) == [50_016, 15 * 50_016]


def test_a_file_replaced_on_the_server_is_an_error(server, tmp_path):
    dataset = tio.TFRecordDataset(f"{server.url}/data/part-00000", ID)
    os.utime(tmp_path / "data/part-00000", (1, 1))
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        dataset[0]


@pytest.mark.filterwarnings("ignore:.*Trying again")
def test_credentials_reach_no_message_cache_name_or_state(server, cache):
    server.token = "sig=hunter2"
    url = server.url.replace("//", "//user:swordfish@") + "/data/part-00000?sig=hunter2"
    dataset, stream = tio.TFRecordDataset(url, ID), tio.TFRecordStream(url, ID)
    tio.TFRecordDataset(url, ID, cache=True)[0]
    seen = [json.dumps(tio.Loader(each, 4).state_dict()) for each in (dataset, stream)]
    seen += [f"{file} {file.read_bytes()}" for file in cache.glob("*/*")]
    for fault in ({"token": "expired"}, {"fail_every": 1}):
        vars(server).update(fault)
        with pytest.raises(OSError, match="part-00000") as caught:
            dataset[0]
        assert caught.value.__context__ is None
        seen += traceback.format_exception(caught.value)
    assert not any(secret in text for text in seen for secret in ("hunter2", "swordfish"))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"<Error><Code>Late</Code><Message>Go</Message><Key>x</Key></Error>", ": Late: Go"),
        ({"error": {"message": "Late", "key": "x"}}, ": Late"),
        (b"Late: hunter%2B2, hunter+2, Bearer swordfish", ": Late: ***, ***, Bearer ***"),
        (b"<html><body>A page</body></html>", ""),
        (b"long" * 10_000, ""),
    ],
    ids=["xml", "json", "text", "html", "long"],
)
def test_a_reason_is_the_message_alone_without_the_secrets_it_quotes(server, body, reason):
    server.refusals = [(302, {"Location": "/signed?sig=hunter%2B2"}), (403, (), body)]
    options = {"headers": {"Authorization": "Bearer swordfish"}}
    with pytest.raises(PermissionError) as caught:
        tio.TFRecordStream(f"{server.url}/file", storage_options=options)
    assert f"'Forbidden{reason}'" in str(caught.value) and "hunter" not in str(caught.value)


def test_another_backend_is_retried_in_smaller_pieces(monkeypatch, tmp_path):
    payloads = [bytes([n]) * 30_000 for n in range(9)]
    fsspec.filesystem("memory").pipe("/flaky", write(tmp_path / "data", payloads).read_bytes())
    cat_file = MemoryFileSystem.cat_file

    def short_reads_only(fs, path, start, end):
        if end - start > 70_000:
            raise ConnectionResetError
        return cat_file(fs, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", short_reads_only)
    assert list(tio.TFRecordStream("memory://flaky", bytes)) == payloads


def test_a_missing_backend_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        tio.TFRecordDataset("gs://bucket/file")


def test_a_replaced_object_is_noticed_on_other_stores(tmp_path, upload, s3_options, monkeypatch):
    url = upload(write(tmp_path / "data", [b"old"]).parent)
    dataset = tio.TFRecordDataset(url, bytes, storage_options=s3_options)
    assert dataset[0] == b"old"
    fsspec.filesystem("s3", **s3_options).pipe(
        f"{url}/data", write(tmp_path / "new", [b"new"]).read_bytes()
    )
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        dataset[0]


@pytest.mark.filterwarnings("ignore:The server")
def test_a_download_is_made_again_after_the_cache_is_cleared(server, cache):
    server.ignores_range = True
    dataset = tio.TFRecordDataset(f"{server.url}/data/part-00000", ID)
    shutil.rmtree(cache)
    assert ids([dataset[[149, 3]]]) == [149, 3]


def test_any_answer_about_a_missing_index_means_that_there_is_none(server):
    server.missing_status = 400
    assert ids(tio.TFRecordDataset(f"{server.url}/data/part-00000", ID)) == ALL[:150]


def test_an_index_that_cannot_be_uploaded_says_so_once(server):
    with pytest.raises(PermissionError, match=r"^Cannot write \S+: PermissionError: HTTP is read-"):
        tio.build_index(f"{server.url}/data/part-00000")


def test_a_password_that_breaks_its_url_is_not_repeated(server):
    with pytest.raises(ValueError, match="Percent-encode") as caught:
        tio.TFRecordStream(server.url.replace("//", "//user:hunter/2@"))
    assert "hunter" not in str(caught.value)


@pytest.mark.skipif("TORCHREC_IO_TEST_S3_PORT" in os.environ, reason="SeaweedFS cannot store one")
def test_an_empty_object_does_not_hide_the_folder_of_its_name(tmp_path, upload, s3_options):
    numbered(tmp_path, SIZES)
    url = upload(tmp_path)
    fsspec.filesystem("s3", **s3_options).pipe(url, b"")
    for files in url, url.replace("my data", "my*/part-*"):
        assert ids(tio.TFRecordStream(files, ID, storage_options=s3_options)) == ALL
