"""The models whose profiling cost is measured. Batches are drawn from a fixed, learnable set."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from gradsift.demo.text import python_reference
from gradsift.demo.workload import RECIPES, Recipe, Training


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.branch = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.branch(x) + self.skip(x))


class Classifier:
    """Ten classes, each a fixed pattern under noise."""

    def __init__(self, model, optimizer, shape):
        self.model, self.optimizer = model, optimizer
        self._labels = torch.randint(10, (8192,))
        self._inputs = torch.randn(8192, *shape) + 0.05 * torch.randn(10, *shape)[self._labels]

    def step(self):
        picked = torch.randint(len(self._labels), (32,))
        loss = F.cross_entropy(self.model(self._inputs[picked]), self._labels[picked])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    return Classifier(
        model, torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True), (3, 32, 32)
    )


def gpt():
    recipe = Recipe(steps=1000, profiled_steps=1000, width=128, context=64, lr=1e-3, depth=4)
    return Training(recipe, python_reference(), recipe.steps)


def mlp():
    hidden = [part for size in (784, 2048, 2048) for part in (nn.Linear(size, 2048), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(2048, 10))
    return Classifier(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), (784,))


def demo(name):
    recipe = RECIPES[name][0]
    return Training(recipe, python_reference(), recipe.steps)


WORKLOADS = {"resnet20": resnet20, "gpt": gpt, "mlp": mlp}
#: The profile that `gradsift demo` makes of each of its workloads, and that profile's steps.
DEMOS = {
    title: (functools.partial(demo, name), RECIPES[name][0].profiled_steps)
    for title, name in (("demo", "gpt"), ("gru-demo", "gru"))
}
