"""A fine-tuning run with a common mistake in it. Run it, and then: gradsift report"""

import torch
import torch.nn.functional as F
from torch import nn

import gradsift

torch.manual_seed(0)
model = nn.Sequential()
model.backbone = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
model.head = nn.Linear(128, 100)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
# The mistake: the new head comes after the optimizer was made, so it never trains.
model.head = nn.Linear(128, 8)

with gradsift.profile(model, optimizer, name="new-head") as run:
    for _ in range(200):
        x = torch.randn(256, 32)
        loss = F.cross_entropy(model(x), x[:, :8].argmax(1))
        model.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
print(f"final loss {loss.item():.2f}")
