import hashlib
import struct

import torch
from torch.utils.data import DataLoader, Subset

import torchrec_io as tio


def count(items):
    return struct.pack("<Q", len(items))


def encoded(values):
    if isinstance(values, torch.Tensor):
        return count(values) + values.numpy().tobytes()
    return count(values) + b"".join(count(value) + value for value in values)


def digest(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()


def test_every_file_gives_what_tensorflow_reads(corpus_files, engine):
    assert len(corpus_files) == 26
    for path, expected in corpus_files.items():
        for payloads in (
            (tio.TFRecordDataset(path, bytes)[:], list(tio.TFRecordStream(path, bytes)))
            if expected["records"]
            else ([],)
        ):
            assert len(payloads) == expected["records"] == len(tio.TFRecordDataset(path, bytes))
            assert digest(count(payload) + payload for payload in payloads) == expected["sha256"]
        if expected["kind"] not in ("Example", "SequenceExample"):
            continue
        batches = list(DataLoader(tio.TFRecordDataset(path), batch_size=500))
        features, lists = expected.get("features", {}), expected.get("feature_lists", {})
        assert {name for batch in batches for name in batch} == {*features, *lists}
        for name, feature in features.items():
            rows = [row for batch in batches for row in batch[name]]
            assert digest(map(encoded, rows)) == feature["sha256"], (path, name)
        for name, feature in lists.items():
            rows = [row for batch in batches for row in batch[name]]
            steps = (count(row) + b"".join(map(encoded, row)) for row in rows)
            assert digest(steps) == feature["sha256"], (path, name)


def test_a_network_learns_mnist(corpus):
    features = {"image_floats": tio.Fixed(torch.float32, 784), "image_class": tio.Fixed("int64")}
    dataset = tio.TFRecordDataset(corpus / "tensorflow__tfx/mnist.tfrecord", features)
    torch.manual_seed(0)
    layers = torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = DataLoader(Subset(dataset, range(800)), 32, shuffle=True, num_workers=2)
    for _ in range(8):
        for batch in loader:
            optimizer.zero_grad()
            logits = model(batch["image_floats"])
            torch.nn.functional.cross_entropy(logits, batch["image_class"]).backward()
            optimizer.step()
    test = dataset[800:]
    assert (model(test["image_floats"]).argmax(1) == test["image_class"]).sum() > 150


def test_the_rlds_folder_loads_in_one_line(corpus):
    episodes = tio.TFRecordDataset.from_tfds(corpus / "octo-models__octo/bridge_dataset", "train")
    steps = episodes[24]["steps"]
    assert len(episodes) == 25
    assert (steps["action"].shape, steps["action"].dtype) == ((10, 7), torch.float32)
    assert steps["observation"]["image_0"].shape == (10, 3, 64, 64)
    assert steps["is_first"].tolist() == [True] + [False] * 9
    assert [type(text) for text in steps["language_instruction"]] == [str] * 10
