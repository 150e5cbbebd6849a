"""Train a classifier from TFRecord files.

    python examples/train.py
    python examples/train.py 'data/train-*' --input image_floats --label image_class

With no files, it writes a small data set of its own and learns that.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import torchrec_io as tio


def write_bars(folder: Path) -> list[Path]:
    """Write noisy images whose label says where their bright bar is."""
    features = {"image": tio.Image("L"), "label": tio.Fixed(torch.int64)}
    with tio.TFRecordWriter(folder / "bars", features, shard_size=1000) as writer:
        for label in torch.randint(4, (4000,)):
            image = torch.randint(200, (1, 16, 16), dtype=torch.uint8)
            image[:, 4 * label : 4 * label + 4] += 40
            writer.write({"image": image, "label": label})
    return writer.paths


def choose_features(files: list[str] | list[Path], input_key: str, label_key: str) -> dict:
    """Look at some records, to read images, tensors, lists of numbers or raw bytes alike."""
    found = tio.infer_features(files, limit=100)
    if input_key not in found or label_key not in found:
        raise SystemExit(f"Choose --input and --label from: {', '.join(found)}")
    spec = found[input_key]
    if isinstance(spec, tio.Image):
        spec = tio.Image(spec.mode, size=(32, 32))
    elif spec == tio.Fixed(bytes):
        spec = tio.Raw(torch.uint8)
    return {"input": replace(spec, key=input_key), "label": tio.Fixed(torch.int64, key=label_key)}


def prepare(batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = batch["input"].flatten(1)
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs.float(), batch["label"]


def train(files: list[str] | list[Path], args: argparse.Namespace) -> None:
    dataset = tio.TFRecordDataset(files, choose_features(files, args.input, args.label))
    training, held_out = random_split(dataset, [0.8, 0.2])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    collate = tio.Collate(device, transform=prepare)
    loader = DataLoader(training, batch_size=256, shuffle=True, num_workers=2, collate_fn=collate)

    labels = tio.TFRecordDataset(files, {"label": dataset.features["label"]})
    classes = 1 + max(int(batch["label"].max()) for batch in tio.Loader(labels, 256))
    size = dataset[0]["input"].numel()
    model = nn.Sequential(
        nn.LayerNorm(size), nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, classes)
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=2e-3)
    for epoch in range(args.epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            batches = DataLoader(held_out, batch_size=256, collate_fn=collate)
            right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
        print(f"epoch {epoch}: {right / max(len(held_out), 1):.1%} of the held-out records right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", help="paths, folders, globs or URLs")
    parser.add_argument("--input", default="image", help="the feature to learn from")
    parser.add_argument("--label", default="label", help="the integer feature to predict")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            train(args.files or write_bars(Path(scratch)), args)
        except (tio.TFRecordError, FileNotFoundError) as error:
            raise SystemExit(str(error)) from None
