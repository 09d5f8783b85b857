"""An ordinary training loop for the small language models."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import platform
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsift.demo.gpt import GPT
from gradsift.demo.recurrent import RecurrentLM
from gradsift.demo.text import Text

HELD_OUT = "held_out_loss"
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Recipe:
    """The model's size and the training settings for one of the demo's workloads."""

    steps: int
    profiled_steps: int
    width: int
    context: int
    lr: float
    depth: int = 6
    batch: int = 16
    #: "gpt", "gru" or "lstm".
    model: str = "gpt"


FULL = Recipe(steps=700, profiled_steps=200, width=96, context=64, lr=3e-3)
QUICK = Recipe(steps=150, profiled_steps=80, width=64, context=32, lr=3e-3)
_GRU = Recipe(
    steps=400, profiled_steps=100, width=48, context=512, lr=2e-2, depth=1, batch=2, model="gru"
)
#: For each of the demo's workloads: the full recipe, and the quick one.
RECIPES = {
    "gpt": (FULL, QUICK),
    "gru": (_GRU, dataclasses.replace(_GRU, steps=120, profiled_steps=40, context=128)),
}


def keep_freed_memory() -> None:
    """Stop glibc from returning memory at every step.

    The page faults that follow slow a baseline down, which would flatter any saving.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


class Training:
    """A fresh model and optimizer, with a learning-rate schedule that ends at `steps`."""

    def __init__(self, recipe: Recipe, text: Text, steps: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        self.model: nn.Module = (
            GPT(text.vocabulary, recipe.context, recipe.width, recipe.depth)
            if recipe.model == "gpt"
            else RecurrentLM(text.vocabulary, recipe.width, recipe.depth, recipe.model)
        )
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), recipe.lr, betas=(0.9, 0.99), fused=True
        )
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: min(
                20 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps)
            ),
        )
        self.steps = steps
        self._recipe = recipe
        self._text = text
        self._batches = torch.Generator().manual_seed(seed)

    def step(self) -> Tensor:
        span, text = self._recipe.context + 1, self._text.train
        starts = torch.randint(len(text) - span, (self._recipe.batch, 1), generator=self._batches)
        loss = self._loss(text[starts + torch.arange(span)])
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self._schedule.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        span = self._recipe.context + 1
        windows = self._text.held_out.unfold(0, span, span)
        total = sum(self._loss(part).item() * len(part) for part in windows.split(64))
        return {HELD_OUT: total / len(windows)}

    def _loss(self, windows: Tensor) -> Tensor:
        logits = self.model(windows[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
