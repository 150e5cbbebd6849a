"""Clone behaviour from an RLDS data set, such as one of Open X-Embodiment.

python examples/rlds_policy.py path/to/bridge_dataset --observation state
"""

import argparse

import torch
from torch import nn

import torchrec_io as tio

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("directory", help="a TFDS folder, or its URL")
parser.add_argument("--split", default="train")
parser.add_argument("--observation", default="state", help="a vector under steps/observation")
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()
torch.manual_seed(0)

# Only what is selected is decoded, so the camera images cost next to nothing.
select = ["steps/action", f"steps/observation/{args.observation}"]
episodes = tio.TFRecordStream.from_tfds(args.directory, args.split, select=select, shuffle=True)
loader = tio.Loader(episodes, batch_size=8)


def steps_of(batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of episodes is Ragged, and its values are all their steps, end to end."""
    steps = batch["steps"]
    return steps["observation"][args.observation].values.float(), steps["action"].values.float()


states, actions = steps_of(next(iter(loader)))
policy = nn.Sequential(nn.Linear(states.shape[1], 64), nn.Tanh(), nn.Linear(64, actions.shape[1]))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
for epoch in range(args.epochs):
    losses = []
    for states, actions in map(steps_of, loader):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(policy(states), actions)).backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.5f}")
