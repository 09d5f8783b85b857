"""Short training runs for `perforation.py`, and the parts that `long.py` shares.

The data sets are Debian's `fortunes` and `dataset-fashion-mnist`.
"""

import functools
import gzip
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tasks.workloads import Block
from torch import nn

from gradsift.demo.text import python_reference
from gradsift.demo.workload import HELD_OUT, Recipe, Training

FORTUNES = Path("/usr/share/games/fortunes")
FASHION = Path("/usr/share/datasets/fashion-mnist")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = (
    *("art", "computers", "definitions", "knghtbrd", "men-women"),
    *("politics", "science", "songs-poems", "work", "zippy"),
)


def require(folder, package):
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Install it: apt-get install {package}")


class Supervised:
    """AdamW with clipping, a 5% warm-up, and a cosine decay to zero at `steps`."""

    def __init__(self, model, data, steps, seed, lr, batch):
        self.model, self.steps = model, steps
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr, fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: min(20 * (step + 1) / steps, 0.5 + 0.5 * math.cos(math.pi * step / steps)),
        )
        self._train, self._held_out = data
        order = torch.Generator().manual_seed(seed)
        size = len(self._train[1])
        epochs = [torch.randperm(size, generator=order) for _ in range(steps * batch // size + 1)]
        self._batches = iter(torch.cat(epochs).split(batch))

    def loss(self, inputs, labels):
        return F.cross_entropy(self.model(inputs), labels)

    def step(self):
        picked = next(self._batches)
        inputs, labels = self._train
        loss = self.loss(inputs[picked], labels[picked])
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self._schedule.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        parts = list(zip(*(part.split(100) for part in self._held_out), strict=True))
        total = sum(self.loss(inputs, labels).item() * len(inputs) for inputs, labels in parts)
        return {HELD_OUT: total / len(self._held_out[0])}


@functools.cache
def fashion():
    require(FASHION, "dataset-fashion-mnist")

    def read(name, header):
        raw = gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    return [
        (
            (read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353,
            read(f"{part}-labels-idx1", 8).long(),
        )
        for part in ("train", "t10k")
    ]


def ten_topics():
    """Each distinct fortune of those files, with its file's number."""
    require(FORTUNES, "fortunes")
    return {
        " ".join(text.split()): label
        for label, topic in enumerate(TOPICS)
        for text in (FORTUNES / topic).read_text("utf-8", "replace").split("\n%\n")
        if text.strip()
    }


@functools.cache
def topic_tokens(most):
    from transformers import AutoTokenizer

    tokenize, labelled = AutoTokenizer.from_pretrained(MINILM), ten_topics()
    ids = tokenize(list(labelled), padding=True, truncation=True, max_length=most)["input_ids"]
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    ids, labels = torch.tensor(ids)[order], torch.tensor(list(labelled.values()))[order]
    return (ids[1500:], labels[1500:]), (ids[:1500], labels[:1500])


class TopicClassifier(nn.Module):
    def __init__(self, topics):
        from transformers import AutoModel

        super().__init__()
        self.bert = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train()
        self.head = nn.Linear(self.bert.config.hidden_size, topics)

    def forward(self, ids):
        mask = ids != self.bert.config.pad_token_id
        states = self.bert(ids, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def minilm(steps, seed, lr):
    data = topic_tokens(24)
    torch.manual_seed(seed)
    return Supervised(TopicClassifier(len(TOPICS)), data, steps, seed, lr, batch=16)


def resnet(steps, seed, lr):
    torch.manual_seed(seed)
    widths = [16] * 4 + [32] * 3 + [64] * 2
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    return Supervised(model, fashion(), steps, seed, lr, batch=32)


def gpt(steps, seed, lr):
    recipe = Recipe(steps=steps, profiled_steps=steps, width=96, context=64, lr=lr)
    return Training(recipe, python_reference(), steps, seed)


@functools.cache
def _fortune_bytes():
    """Windows of 48 bytes, and each position's next byte. The last 2% of each file is held out."""
    require(FORTUNES, "fortunes")
    texts = [(FORTUNES / topic).read_bytes() for topic in TOPICS]
    train = b"".join(text[: -len(text) // 50] for text in texts)
    held_out = b"".join(text[-len(text) // 50 :] for text in texts)
    windows = (
        torch.tensor(list(part)).clamp(max=127).unfold(0, 49, 49) for part in (train, held_out)
    )
    return [(part[:, :-1], part[:, 1:]) for part in windows]


class ByteLlama(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
        config = LlamaConfig(vocab_size=128, num_attention_heads=4, use_cache=False, **sizes)
        self.llama = LlamaForCausalLM(config)

    def forward(self, ids):
        return self.llama(ids).logits.transpose(1, 2)


def llama(steps, seed, lr):
    torch.manual_seed(seed)
    return Supervised(ByteLlama(), _fortune_bytes(), steps, seed, lr, batch=16)


class Task(NamedTuple):
    build: Callable
    steps: int
    #: The best of a grid with steps of two, by the held-out loss on seed 0.
    lr: float

    def new(self, steps, seed):
        return self.build(steps, seed, self.lr)


#: About a minute each, on one core.
TASKS = {
    "minilm": Task(minilm, 125, 2e-4),
    "resnet": Task(resnet, 1200, 5e-3),
    "gpt": Task(gpt, 620, 3e-3),
    "llama": Task(llama, 1000, 1.5e-3),
}
