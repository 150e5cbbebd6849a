"""Write pairs of a JPEG and a palette PNG, then read batches in which both are cropped alike.

    python examples/segmentation.py [FOLDER]

FOLDER holds images/NAME.jpg and masks/NAME.png. Without it, the script draws pictures of its own.
Shards are written into pairs/, in the current folder.
"""

import sys
from pathlib import Path

import numpy as np
import PIL.Image
import torch

import torchrec_io as tio

crop = tio.Crop.random(scale=(0.25, 1), flip=True)  # Equal crops draw one box for both.
features = {
    "image": tio.Image(size=256, crop=crop),
    "mask": tio.Image("P", size=256, crop=crop),  # Class ids, never colours or blends.
}


def make_pictures(folder: Path) -> Path:
    """Draw patches of red, green and blue, which are the classes 0, 1 and 2."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for n in range(12):
        classes = np.random.default_rng(n).integers(3, size=(6, 6), dtype=np.uint8)
        mask = PIL.Image.fromarray(classes.repeat(50, 0).repeat(45 + n, 1))
        mask.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
        mask.save(folder / "masks" / f"{n}.png")
        mask.convert("RGB").save(folder / "images" / f"{n}.jpg")
    return folder


def write_shards(folder: Path) -> list[Path]:
    """Store the files as they are. Cropping and resizing happen when they are read."""
    masks = sorted((folder / "masks").glob("*.png"))
    if not masks:
        raise SystemExit(f"There is no {folder}/masks/*.png.\n\n{__doc__}")
    with tio.TFRecordWriter("pairs/train", features, shard_size=3) as writer:
        for mask in masks:
            image = folder / "images" / f"{mask.stem}.jpg"
            writer.write({"image": image.read_bytes(), "mask": mask.read_bytes()})
    return writer.paths


if __name__ == "__main__":
    shards = write_shards(Path(sys.argv[1]) if sys.argv[1:] else make_pictures(Path("pictures")))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for batch in tio.Loader(tio.TFRecordDataset(shards, features), 4, shuffle=True, device=device):
        images, targets = batch["image"] / 127.5 - 1, batch["mask"][:, 0].long()
        # In place of a model, this guesses each pixel's class by its strongest colour.
        right = (images.argmax(1) == targets).float().mean()
        print(list(images.shape), list(targets.shape), targets.unique().tolist(), f"{right:.3f}")
