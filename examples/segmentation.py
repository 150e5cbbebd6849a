"""Write image and mask pairs as serialized tensors, then read shuffled, randomly cropped batches.

    python examples/segmentation.py [FOLDER]

FOLDER holds images/NAME and masks/NAME. Shards are written into the current folder.
"""

import sys
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio

CROP = 256
features = dict.fromkeys(["image", "mask"], tio.SerializedTensor(torch.uint8, (None, None, 3)))


def make_pictures(folder: Path) -> Path:
    for n in range(12):
        image = np.random.default_rng(n).integers(256, size=(300, 280 + n, 3), dtype=np.uint8)
        for kind, pixels in (("images", image), ("masks", (image > 127).astype(np.uint8))):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(pixels).save(folder / kind / f"{n}.png")
    return folder


def write_shards(folder: Path) -> list[Path]:
    with tio.TFRecordWriter("pairs/train", features, shard_size=3) as writer:
        for path in sorted((folder / "images").iterdir()):
            files = {"image": path, "mask": folder / "masks" / path.name}
            writer.write(
                {k: np.asarray(PIL.Image.open(f).convert("RGB")) for k, f in files.items()}
            )
    return writer.paths


def crop_and_normalise(sample: dict) -> dict:
    top, left = (int(torch.randint(size - CROP + 1, ())) for size in sample["image"].shape[:2])
    image, mask = (sample[name][top : top + CROP, left : left + CROP] for name in features)
    return {"image": image / 127.5 - 1, "mask": mask}


if __name__ == "__main__":
    shards = write_shards(Path(sys.argv[1]) if sys.argv[1:] else make_pictures(Path("pictures")))
    dataset = tio.TFRecordDataset(shards, features, transform=crop_and_normalise)
    for batch in DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2):
        print(batch["image"].dtype, list(batch["image"].shape), list(batch["mask"].shape))
