"""Train on JPEGs as for ImageNet: random crops to train, and centre crops to validate.

    python examples/imagenet.py
    python examples/imagenet.py 'imagenet/train-*' 'imagenet/validation-*' --checkpoint full-run.pt

With no files, it writes a small data set of its own into the current folder. Run the same command
again to go on from its checkpoint. A run on other data needs a checkpoint of its own.
"""

import argparse
import io
import os
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import nn

import torchrec_io as tio

SAVE_EVERY = 500
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def features(crop: tio.Crop, args: argparse.Namespace) -> dict[str, tio.Image | tio.Fixed]:
    return {
        "image": tio.Image(size=args.size, crop=crop, channels_last=True, key=args.image),
        "label": tio.Fixed(torch.int64, key=args.label),
    }


class Normalise(nn.Module):
    """Makes floats of uint8 pixels on the device, so that a quarter of the bytes travel there."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(MEAN).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(STD).view(3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.std


def small_network(classes: int) -> nn.Module:
    """Put your own model here, such as torchvision's ResNet-50."""
    layers: list[nn.Module] = []
    for inputs, outputs, step in ((3, 16, 4), (16, 32, 2), (32, 64, 2)):
        layers += [nn.Conv2d(inputs, outputs, step, step), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def validate(model: nn.Module, loader: tio.Loader) -> str:
    model.eval()
    right = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in loader])
    model.train()
    return f"of {len(right):,} images {right.float().mean():.1%} right"


def train(train_files: str, validation_files: str, args: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A broken image gives a warning, and does not end the run. In training another takes its place.
    random = features(tio.Crop.random(flip=True), args)
    training = tio.TFRecordDataset(train_files, random, on_error="replace")
    loader = tio.Loader(training, args.batch_size, shuffle=True, drop_last=True, device=device)
    # Each sample must count exactly once. So a broken one is skipped, and not replaced, and the
    # samples are not shared out between ranks, which would pad the last batch with repeats.
    center = features(tio.Crop.center(0.875), args)
    validation = tio.TFRecordStream(validation_files, center, on_error="skip", world_size=1)
    validation_loader = tio.Loader(validation, args.batch_size, device=device)

    model = nn.Sequential(Normalise(), small_network(args.classes))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    # The loader's state fixes the crops and flips too, so a resumed run sees the same pixels.
    parts = {"model": model, "optimizer": optimizer, "rates": rates, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    def save() -> None:
        partial = f"{args.checkpoint}.partial"
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        os.replace(partial, args.checkpoint)

    steps = 0
    while (epoch := loader.epoch) < args.epochs:
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            rates.step()
            steps += 1
            if steps % SAVE_EVERY == 0 or steps == args.stop_after:
                save()
            if steps == args.stop_after:
                return
        print(f"epoch {epoch}: loss {loss:.5f}, {validate(model, validation_loader)}")
        save()


def write_photos(path: str, count: int) -> str:
    """Write noisy JPEGs of many sizes, whose label is their tint, under ImageNet's keys."""
    if not Path(path).exists():
        rng = np.random.default_rng(count)
        features = {"image/encoded": tio.Image(), "image/class/label": tio.Fixed(torch.int64)}
        with tio.TFRecordWriter(path, features) as writer:
            for label in rng.integers(3, size=count):
                pixels = rng.integers(200, size=(*rng.integers(160, 320, 2), 3), dtype=np.uint8)
                pixels[..., label] += 50
                PIL.Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
                writer.write({"image/encoded": jpeg.getvalue(), "image/class/label": label})
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("train", nargs="?", help="a path, folder, glob or URL")
    parser.add_argument("validation", nargs="?", help="likewise")
    parser.add_argument("--image", default="image/encoded", help="the feature with the image")
    parser.add_argument("--label", default="image/class/label", help="the feature with its class")
    parser.add_argument("--classes", type=int, default=1001, help="the highest label, plus one")
    parser.add_argument("--size", type=int, default=224, help="of a crop, in pixels")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, default="imagenet.pt", help="to resume from")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="stop early, to resume")
    args = parser.parse_args()
    if args.train and not args.validation:
        parser.error("name the validation files too")
    torch.manual_seed(0)
    try:
        train(
            args.train or write_photos("train.tfrecord", 384),
            args.validation or write_photos("validation.tfrecord", 64),
            args,
        )
    except (tio.TFRecordError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
