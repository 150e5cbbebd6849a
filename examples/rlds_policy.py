"""Clone behaviour from RLDS data sets, such as those of Open X-Embodiment, mixed by weight.

    python examples/rlds_policy.py path/to/bridge_dataset --observation state
    python examples/rlds_policy.py bridge_dataset jaco_play --weights 2,1 \\
        --observation state,joint_pos --checkpoint policy.pt

The policy sees two frames and two states, and predicts the next actions. An action that is a dict,
as RT-1's is, is joined into one vector in the order of its names. Run the same command again to
resume from the checkpoint.
"""

import argparse
import math
import os
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchrec_io as tio

HISTORY, CHUNK, SIZE = [-1, 0], 8, 64


def open_episodes(folder: str, split: str, observation: str, camera: str) -> tio.TFRecordDataset:
    """Open a data set with its action, one observation, and one camera renamed to "frame"."""
    stored = tio.TFRecordDataset.from_tfds(folder, split).features["steps"]["observation"]
    cameras = [name for name, spec in stored.items() if getattr(spec, "dtype", None) == tio.Image()]
    if camera and camera not in stored:
        raise SystemExit(f"{folder} has no camera {camera!r}. Its colour cameras are {cameras}.")
    # Where there is no camera, the default makes the frames black, and marks them as not valid.
    frame = tio.Image(size=SIZE, crop=tio.Crop.random(scale=(0.8, 1)), default=0)
    key = f"steps/observation/{camera or next(iter(cameras), 'image')}"
    return tio.TFRecordDataset.from_tfds(
        folder,
        split,
        select=["steps/action", f"steps/observation/{observation}", "steps/frame"],
        features={"steps": {"frame": tio.VarLen(frame, key=key)}},
    )


def joined(value: torch.Tensor | dict) -> torch.Tensor:
    """Return a feature, or all those in a dict side by side, as floats `[steps, dimensions]`."""
    if isinstance(value, dict):
        return torch.cat([joined(value[name]) for name in sorted(value)], dim=1)
    return value.float().reshape(len(value), -1)


def vectors(episode: dict, observation: str) -> dict:
    """Reduce an episode to one action vector and one state vector for each step."""
    action, state = episode["steps"]["action"], episode["steps"]["observation"][observation]
    return {"steps": {"action": joined(action), "state": joined(state)}}


def quantiles(values: torch.Tensor) -> torch.Tensor:
    """Return the 1% and the 99% quantile of each dimension."""
    return torch.tensor(np.quantile(values, [0.01, 0.99], axis=0)).float()


def scaled(values: torch.Tensor, bounds: torch.Tensor, width: int) -> torch.Tensor:
    """Map the bounds to -1 and 1, and pad to the width of the robot with the most dimensions."""
    low, high = bounds
    unit = (2 * values - low - high) / (high - low).clamp(min=1e-8)
    return nn.functional.pad(unit.clamp(-1, 1), (0, width - len(low)))


def standardise(episode: dict, observation: str, bounds: dict, widths: dict) -> dict:
    """Give all robots' episodes the same names, ranges and widths, so that they share batches."""
    found = vectors(episode, observation)["steps"]
    return {
        "steps": {name: scaled(found[name], bounds[name], widths[name]) for name in found},
        "has_dimension": torch.arange(widths["action"]) < bounds["action"].shape[1],
    }


class Policy(nn.Module):
    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        self.eyes = nn.Sequential(
            *(nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        )
        inputs = len(HISTORY) * (128 + states)
        self.head = nn.Sequential(
            nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, CHUNK * actions)
        )

    def forward(self, batch: dict) -> torch.Tensor:
        frames, valid = batch["steps"]["frame"], batch["window"]["valid"]
        seen = self.eyes(frames.flatten(0, 1) / 255).unflatten(0, frames.shape[:2])
        seen = seen * valid["steps/frame"][..., None]
        inputs = torch.cat([seen, batch["steps"]["state"]], dim=2)  # [B, history, features]
        return self.head(inputs.flatten(1)).unflatten(1, (CHUNK, -1))


def masked_loss(predicted: torch.Tensor, batch: dict) -> torch.Tensor:
    """Count neither the actions past an episode's end, nor the dimensions that a robot lacks."""
    mask = batch["window"]["valid"]["steps/action"][..., None] & batch["has_dimension"][:, None]
    return ((predicted - batch["steps"]["action"]).square() * mask).sum() / mask.sum()


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    episodes, bounds = [], []
    for folder, name, camera in zip(args.directory, args.observation, args.camera, strict=True):
        episodes.append(open_episodes(folder, args.split, name, camera))
        steps = tio.Steps(episodes[-1], prepare=partial(vectors, observation=name))
        # A column reads no image.
        bounds.append({key: quantiles(steps.column(f"steps/{key}")) for key in ("action", "state")})
    widths = {key: max(each[key].shape[1] for each in bounds) for key in bounds[0]}

    windows = {"steps/frame": HISTORY, "steps/state": HISTORY, "steps/action": range(CHUNK)}
    parts = [
        tio.Steps(
            own, windows, prepare=partial(standardise, observation=name, bounds=b, widths=widths)
        )
        for own, name, b in zip(episodes, args.observation, bounds, strict=True)
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch_size = min(args.batch_size, total := sum(map(len, parts)))
    loader = tio.Loader(
        tio.Mixture(parts, list(map(float, args.weights)), stop="never"), batch_size, device=device
    )

    policy = Policy(widths["state"], widths["action"]).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    stateful, first = {"policy": policy, "optimizer": optimizer, "loader": loader}, 0
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        first = saved["epochs"]
        for name, part in stateful.items():
            part.load_state_dict(saved[name])

    # The mixture never ends, so an epoch here is as many samples as the data sets hold together.
    batches = iter(loader)
    for epoch in range(first, args.epochs):
        losses = []
        for batch in islice(batches, math.ceil(total / batch_size)):
            optimizer.zero_grad()
            (loss := masked_loss(policy(batch), batch)).backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.5f}")
        if args.checkpoint:  # The bounds turn the policy's outputs back into a robot's actions.
            saved = {name: part.state_dict() for name, part in stateful.items()}
            torch.save(
                saved | {"epochs": epoch + 1, "bounds": bounds}, f"{args.checkpoint}.partial"
            )
            os.replace(f"{args.checkpoint}.partial", args.checkpoint)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", nargs="+", help="TFDS folders, or their URLs")
    parser.add_argument("--weights", default="1", help="each one's share of the steps")
    parser.add_argument("--split", default="train")
    parser.add_argument("--observation", default="state", help="a vector under steps/observation")
    parser.add_argument(
        "--camera", default="", help="an image there (default: the first in colour)"
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from")
    args = parser.parse_args()
    for name in ("weights", "observation", "camera"):
        values = getattr(args, name).split(",")
        if len(values) not in (1, len(args.directory)):
            parser.error(f"--{name} takes one value, or one for each folder, with commas between")
        setattr(args, name, values * (len(args.directory) // len(values)))
    return args


if __name__ == "__main__":
    try:
        main(arguments())
    except (tio.TFRecordError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
