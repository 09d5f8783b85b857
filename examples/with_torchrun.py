"""Profile a DDP or an FSDP2 job, or apply a policy to it.

torchrun --nproc-per-node 2 examples/with_torchrun.py [--fsdp] [--policy policy.yaml]
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradsift

STEPS = 60

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--policy")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 4))
if options.fsdp:
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    # Without this flag, DDP would wait for the gradients that a policy skips.
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

# On every rank, after wrapping the model.
if options.policy:
    run = gradsift.apply(model, optimizer, options.policy, total_steps=STEPS)
else:
    run = gradsift.profile(model, optimizer)
with run:
    for _ in range(STEPS):
        x = torch.randn(64, 32)
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
dist.destroy_process_group()
