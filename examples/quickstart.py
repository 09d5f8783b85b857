"""Profile a model, get a policy, and train with it. Then: gradsift compare profiled faster"""

import torch
import torch.nn.functional as F

import gradsift
from gradsift.demo.gpt import GPT
from gradsift.demo.text import python_reference

STEPS = 100
text = python_reference()


def build():
    torch.manual_seed(0)
    model = GPT(text.vocabulary, context=32, width=64, depth=4)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def train(model, optimizer, run):
    for _ in range(STEPS):
        batch = text.train[torch.randint(len(text.train) - 33, (16, 1)) + torch.arange(33)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)


model, optimizer = build()
with gradsift.profile(model, optimizer, name="profiled") as run:
    train(model, optimizer, run)

policy = gradsift.recommend(total_steps=STEPS)

model, optimizer = build()
with gradsift.apply(model, optimizer, policy, total_steps=STEPS, name="faster") as run:
    train(model, optimizer, run)
