"""An ordinary training loop, in which only the dataset has changed.

Writes its file into the current folder.
"""

import torch
from torch.utils.data import DataLoader, RandomSampler

import torchrec_io as tio

features = {"x": tio.Fixed(torch.float32, shape=(3,)), "y": tio.Fixed(torch.float32, shape=(1,))}
with tio.TFRecordWriter("points.tfrecord", features) as writer:
    for x in torch.randn(512, 3):
        writer.write({"x": x, "y": x @ torch.tensor([1.0, -2.0, 3.0])})

dataset = tio.TFRecordDataset("points.tfrecord", features)
print(len(dataset), list(dataset[0]))

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(3, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    for batch in DataLoader(dataset, batch_size=32, sampler=RandomSampler(dataset)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"].to(device)), batch["y"].to(device)).backward()
        optimizer.step()
print([round(weight, 2) for weight in model.weight[0].tolist()])
