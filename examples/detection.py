"""Train a tiny detector on records of the TensorFlow Object Detection API, with large-scale jitter.

    python examples/detection.py
    python examples/detection.py 'coco/train-*' 'coco/val-*' --classes 91 --size 640

With no files, it writes a small data set of its own into the current folder. Each cell of a grid
predicts a class, and its distances to the four sides of the smallest box that it lies in.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

import torchrec_io as tio

STRIDE = 8
SIDES = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
LABELS = "image/object/class/label"


def network(classes: int) -> nn.Module:
    """Put your own model here. Each cell gives four distances, and a score for each class."""
    layers: list[nn.Module] = [nn.Conv2d(3, 32, STRIDE, STRIDE), nn.ReLU()]
    for dilation in (1, 2):
        layers += [nn.Conv2d(32, 32, 3, 1, dilation, dilation), nn.GroupNorm(4, 32), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, 4 + classes, 1))


def predict(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's centre `[N, 2]`, its box `[B, N, 4]` and its scores `[B, N, classes]`."""
    grid = model(images / 255)
    rows, columns = (torch.arange(n, device=grid.device) for n in grid.shape[2:])
    centres = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * STRIDE
    cells = grid.flatten(2).mT
    reach = cells[..., :4].exp() * STRIDE
    boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
    return centres, boxes, cells[..., 4:]


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared = area(torch.cat([a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:])], -1))
    return shared / (area(a) + area(b) - shared + 1e-6)


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    centres, boxes, scores = predict(model, batch["image"])
    # One more box, which holds no cell, keeps a batch without any objects in shape.
    truth = nn.functional.pad(batch["boxes"], (0, 0, 0, 1))
    labels = nn.functional.pad(batch["labels"], (0, 1))
    # Padding, and a box that the jitter cut off, have no area, so no cell lies in them.
    near, far = truth[:, None, :, :2], truth[:, None, :, 2:]
    is_inside = ((near < centres[:, None]) & (centres[:, None] < far)).all(-1)  # [B, N, boxes]
    smallest = area(truth)[:, None].where(is_inside, torch.inf).argmin(-1)
    is_object = is_inside.any(-1)
    classes = labels.gather(1, smallest) * is_object  # The API keeps 0 for the background.
    misses = 1 - iou(boxes, truth.take_along_dim(smallest[..., None], 1))[is_object]
    return nn.functional.cross_entropy(scores.mT, classes) + misses.sum() / max(len(misses), 1)


@torch.no_grad()
def validate(model: nn.Module, loader: tio.Loader) -> float:
    """Return how well each image's surest box overlaps an object, in the stored image."""
    overlaps = []
    for batch in loader:
        _, boxes, scores = predict(model, batch["image"])
        surest = scores.softmax(-1)[..., 0].argmin(1)
        corners = boxes.take_along_dim(surest[:, None, None], 1).view(-1, 2, 2)
        # The inverse matrix takes (x, y, 1) back to shares of the stored image's sides.
        points = nn.functional.pad(corners, (0, 1), value=1) @ batch["geometry"].inverse().mT
        stored = torch.stack([batch[SIDES[side]] for side in (1, 0, 3, 2)], -1)
        found = iou(points[..., :2].reshape(-1, 1, 4), stored)
        overlaps.append(nn.functional.pad(found, (0, 1)).amax(1))
    return torch.cat(overlaps).mean().item()


def train(train_files: str, validation_files: str, args: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    jitter = tio.Crop.fit(scale=(0.1, 2), flip=True)
    training = {
        "image": tio.Image(size=args.size, crop=jitter, key="image/encoded"),
        "boxes": tio.Boxes("image", key=SIDES, pad=0),
        "labels": tio.VarLen(torch.int64, pad=0, key=LABELS),
    }
    validation = {
        "image": tio.Image(size=args.size, crop=tio.Crop.fit(), key="image/encoded"),
        "geometry": tio.Geometry("image"),
        **dict.fromkeys(SIDES, tio.VarLen(torch.float32, pad=0)),
    }
    dataset = tio.TFRecordDataset(train_files, training)
    loader = tio.Loader(dataset, args.batch_size, shuffle=True, device=device)
    dataset = tio.TFRecordDataset(validation_files, validation)
    validation_loader = tio.Loader(dataset, args.batch_size, device=device)

    model = network(args.classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for epoch in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            rates.step()
        print(f"epoch {epoch}: loss {loss:.3f}, IoU {validate(model, validation_loader):.2f}")


def write_scenes(path: str, count: int) -> str:
    """Write noisy JPEGs of many sizes, each with a few boxes whose label is their colour."""
    if not Path(path).exists():
        rng = np.random.default_rng(count)
        with tio.TFRecordWriter(path) as writer:
            for _ in range(count):
                size = rng.integers(100, 200, 2)
                pixels = rng.integers(100, size=(*size, 3), dtype=np.uint8)
                labels = rng.permutation([1, 2, 3])[: rng.integers(1, 3)]
                near = rng.uniform(0, 0.55, (len(labels), 2))
                boxes = np.hstack([near, near + rng.uniform(0.25, 0.45, near.shape)])
                for box, label in zip(boxes, labels, strict=True):
                    top, left, bottom, right = np.rint(box * np.tile(size, 2)).astype(int)
                    pixels[top:bottom, left:right, label - 1] += 150
                PIL.Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
                sides = dict(zip(SIDES, boxes.T, strict=True))
                writer.write({"image/encoded": jpeg.getvalue(), LABELS: labels, **sides})
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("train", nargs="?", help="a path, folder, glob or URL")
    parser.add_argument("validation", nargs="?", help="likewise")
    parser.add_argument("--classes", type=int, default=4, help="the highest label, plus one")
    parser.add_argument("--size", type=int, default=64, help="of the input, in pixels")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    if args.train and not args.validation:
        parser.error("name the validation files too")
    torch.manual_seed(0)
    try:
        train(
            args.train or write_scenes("scenes-train.tfrecord", 384),
            args.validation or write_scenes("scenes-validation.tfrecord", 64),
            args,
        )
    except (tio.TFRecordError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
