"""Train a model in several processes: `torchrun --nproc-per-node 2 distributed.py [ddp|fsdp]`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import convforge as cf

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, count = dist.get_rank(), dist.get_world_size()


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return model


torch.manual_seed(0)
plain = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 3, 2, 2))
plain, images = plain.to(device), torch.randn(2 * count, 3, 8, 8).to(device)

model = copy.deepcopy(plain)
model = fully_shard(model) if sys.argv[1:] == ["fsdp"] else nn.parallel.DistributedDataParallel(model)
with cf.enable() as usage:
    train(model, images.chunk(count)[rank])

close = {"rtol": 1e-3, "atol": 1e-3} if on_gpu else {}  # there fp32 means TF32
torch.testing.assert_close(model(images), train(plain, images)(images), **close)
if rank == 0:
    print(f"The model trained in {count} processes matches PyTorch's, trained in one.\n{usage}")
dist.destroy_process_group()
