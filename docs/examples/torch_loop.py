"""Train a PyTorch model from Parquet. If it is killed, run it again, and it goes on.

pip install torch torchdata
"""

import os

import numpy as np
import pandas as pd
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import inputfns as ifn

if not os.path.exists("line.parquet"):
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    pd.DataFrame({"x": x, "y": 3 * x + 1}).to_parquet("line.parquet")

# One pass of the loader is all 3 epochs, so its state is the whole position.
data = ifn.parquet_input_fn("line.parquet", label="y", batch_size=50, shuffle=True, num_epochs=3)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
loader = StatefulDataLoader(data.for_torch(), batch_size=None)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if os.path.exists("checkpoint.pt"):
    for name, state in torch.load("checkpoint.pt").items():
        parts[name].load_state_dict(state)

for step, (features, labels) in enumerate(loader, 1):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(features["x"][:, None])[:, 0], labels).backward()
    optimizer.step()
    if step % 25 == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.part")
        os.replace("checkpoint.part", "checkpoint.pt")

print(f"The slope is {model.weight.item():.6f}")
