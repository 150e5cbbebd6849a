import pytest

import torchrec_io as tio
from tests.storage.servers import serve
from tests.support import ID, numbered, plain
from torchrec_io.records.scanner import Scanner

pytest.importorskip("aiohttp")
FEATURES = ID | {"tokens": tio.VarLen("int64")}


@pytest.mark.parametrize("is_prebuilt", [False, True])
@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_remote_records_are_bucketed_and_packed(tmp_path, monkeypatch, compression, is_prebuilt):
    numbered(tmp_path / "data", [9, 0, 7], compression)
    if is_prebuilt:
        tio.build_index(tmp_path / "data", lengths=["tokens"])
        monkeypatch.delattr(Scanner, "take")
    with serve(tmp_path) as server:
        dataset = tio.TFRecordDataset(f"{server.url}/data", FEATURES)
        assert dataset.column("id").tolist() == list(range(16))
        buckets = tio.BucketSampler(dataset.lengths("tokens"), batch_size=2)
        ids = [batch["id"].tolist() for batch in tio.Loader(dataset, batch_sampler=buckets)]
        assert sorted(n for pair in ids for n in pair) == list(range(16))
        assert all(abs(one % 4 - other % 4) <= 1 for one, other in ids)
        documents = tio.TFRecordDataset(f"{server.url}/data", {"tokens": FEATURES["tokens"]})
        rows = plain(tio.Packed(documents, 8)[:]["tokens"])
        assert sum(rows, []) == [n for n in range(16) for _ in range(n % 4)]  # noqa: RUF017
