"""One of two ranks of a gloo job. It prints the ids that both ranks get in each of two epochs."""

import json
import sys

import torch

import inputfns as ifn

path, meeting_place, rank = sys.argv[1:]
torch.distributed.init_process_group(
    "gloo", f"file://{meeting_place}", rank=int(rank), world_size=2
)
dataset = ifn.parquet_input_fn(path, batch_size=4, shuffle=True, remainder="pad").for_torch()
loader, epochs = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1), []
if rank == "0":
    next(iter(loader))  # A look at a batch must not put this rank an epoch ahead.
for _ in range(2):
    epochs.append([])
    for batch in loader:
        both = [torch.empty(4, dtype=torch.int64) for _ in range(2)]
        torch.distributed.all_gather(both, torch.where(batch[ifn.WEIGHT] > 0, batch["id"], -1))
        epochs[-1] += [n for n in torch.cat(both).tolist() if n >= 0]
print(json.dumps(epochs))
torch.distributed.destroy_process_group()
