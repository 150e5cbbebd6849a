"""Train a small classifier on one random clip of each video, from SequenceExamples of JPEG frames.

    python examples/video.py
    python examples/video.py 'kinetics/train-*' --classes 400 --size 112 --frames 16

With no files, it writes a small data set of its own into the current folder, in which stripes
drift left, right, up or down. No single frame tells left from right.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import nn

import torchrec_io as tio


def write_stripes(args: argparse.Namespace, count: int = 64) -> list[Path]:
    rng = np.random.default_rng(0)
    features = {args.label: tio.Fixed("int64"), args.image: tio.FeatureList(tio.Fixed(bytes))}
    with tio.TFRecordWriter("stripes.tfrecord", features) as writer:
        for label in np.arange(count) % 4:
            place, frames = np.indices((40, 40))[label // 2] + rng.uniform(0, 16), []
            for t in range(args.frames * args.stride + rng.integers(20)):
                pixels = 128 + 100 * np.sin(0.4 * (place + t * (-1) ** label))
                PIL.Image.fromarray(pixels.astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
                frames.append(jpeg.getvalue())
            writer.write({args.label: label, args.image: frames})
    return writer.paths


def network(classes: int) -> nn.Module:
    """Put your own model here. It takes `[B, 3, frames, H, W]`."""
    return nn.Sequential(
        *(nn.Conv3d(3, 16, (3, 5, 5), (1, 4, 4), 1), nn.BatchNorm3d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, classes)),
    )


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    # All frames of a clip are cropped to the same box.
    frame = tio.Image(size=args.size, crop=tio.Crop.random(scale=(0.5, 1)))
    features = {
        "frames": tio.FeatureList(frame, key=args.image),
        "label": tio.Fixed("int64", key=args.label),
    }
    videos = tio.TFRecordDataset(args.files or write_stripes(args), features, on_error="replace")
    # A clip begins wherever it fits, anew each epoch. Only its own frames are read and decoded.
    window = {"frames": range(0, args.frames * args.stride, args.stride)}
    clips = tio.Steps(videos, window, group=["frames"], edge="drop", per_episode=1)
    if not len(clips):
        raise SystemExit("No video is long enough for a clip. Check --image, or lower --frames.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = tio.Loader(clips, args.batch_size, shuffle=True, device=device)

    model = network(args.classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(args.epochs):
        losses, correct = [], 0
        for batch in loader:
            scores = model(batch["frames"].transpose(1, 2) / 127.5 - 1)
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(scores, batch["label"])).backward()
            optimizer.step()
            losses.append(loss.detach())
            correct += (scores.argmax(1) == batch["label"]).sum()
        share = 100 * correct / len(clips)
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}, {share:.1f}% of clips right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="?", help="a path, a glob or a URL")
    parser.add_argument("--image", default="image/encoded", help="the feature list of frames")
    parser.add_argument("--label", default="clip/label/index", help="the class, in the context")
    parser.add_argument("--classes", type=int, default=4)
    parser.add_argument("--frames", type=int, default=4, help="in a clip")
    parser.add_argument("--stride", type=int, default=2, help="between a clip's frames")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=10)
    try:
        main(parser.parse_args())
    except (tio.TFRecordError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
