"""A small training run whose parts can be swapped, and the architectures that it trains.

The text is Python's language reference. The images are Debian's `dataset-fashion-mnist`.
"""

import functools
from collections import defaultdict

import torch
import torch.nn.functional as F
import transformers as hf
from tasks.short import fashion
from tasks.workloads import Block
from torch import nn

from gradsift.demo.gpt import GPT
from gradsift.demo.recurrent import RecurrentLM
from gradsift.demo.text import python_reference

text = functools.cache(python_reference)
CONTEXT = 24
_SIZES = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3}
_SIZES["num_attention_heads"] = 4


def images(batch=32):
    pixels, labels = fashion()[0]
    picked = torch.randint(len(labels), (batch,))
    return F.avg_pool2d(pixels[picked], 2), labels[picked]


def next_characters(batch=8):
    starts = torch.randint(len(text().train) - CONTEXT - 1, (batch, 1))
    windows = text().train[starts + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def masked_characters():
    ids, _ = next_characters(16)
    hidden = torch.rand(ids.shape) < 0.2
    return ids.masked_fill(hidden, text().vocabulary), ids.masked_fill(~hidden, -100)


def resnet():
    stem = nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    end = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, Block(16, 16), Block(16, 32), Block(32, 32), *end)


def mlp():
    hidden = [part for size in (196, 128, 128) for part in (nn.Linear(size, 128), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def llama():
    config = hf.LlamaConfig(vocab_size=text().vocabulary, use_cache=False, **_SIZES)
    return hf.LlamaForCausalLM(config)


def bert():
    sizes = {"vocab_size": text().vocabulary + 1, "max_position_embeddings": CONTEXT}
    return hf.BertForMaskedLM(hf.BertConfig(**sizes, **_SIZES))


def vit():
    config = hf.ViTConfig(image_size=14, patch_size=7, num_channels=1, num_labels=10, **_SIZES)
    return hf.ViTForImageClassification(config)


#: Each has a model and a source of batches. Faults are planted in these.
ARCHITECTURES = {
    "ResNet": (resnet, images),
    "MLP": (mlp, images),
    "GPT": (lambda: GPT(text().vocabulary, CONTEXT, 48, 3), next_characters),
    "Llama": (llama, next_characters),
    "BERT": (bert, masked_characters),
    "ViT": (vit, images),
}
OTHERS = {
    kind.upper(): (lambda kind=kind: RecurrentLM(text().vocabulary, 48, 1, kind), next_characters)
    for kind in ("gru", "lstm")
}


class Loop:
    """As it is made, a healthy run: AdamW at a constant rate, with clipping."""

    def __init__(self, architecture, seed, steps):
        torch.manual_seed(seed)
        build, self.batch = (ARCHITECTURES | OTHERS)[architecture]
        self.model, self.steps, self.now = build(), steps, 0
        self.lr, self.limit, self.micro_batches = 2e-3, 1.0, 1
        self.autocast = self.scaler = None
        self.clears = self.unscales = True
        self.schedule = lambda optimizer: None
        self.after_optimizer = lambda: None
        #: Functions to call before each of these steps.
        self.at = defaultdict(list)

    def optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), self.lr)]

    def logits(self, inputs):
        output = self.model(inputs)
        return getattr(output, "logits", output)

    def loss(self, inputs, labels):
        return F.cross_entropy(self.logits(inputs).flatten(0, -2).float(), labels.flatten())

    def train(self, attach):
        optimizers = self.optimizers()
        self.after_optimizer()
        self.optimizer, schedule = optimizers[0], self.schedule(optimizers[0])
        with attach(self.model, optimizers):
            for step in range(self.steps):
                self.now = step
                for action in self.at[self.now]:
                    action()
                self.step(optimizers)
                if schedule is not None:
                    schedule.step()

    def step(self, optimizers):
        scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
        for optimizer in optimizers if self.clears else ():
            optimizer.zero_grad()
        for _ in range(self.micro_batches):
            with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                loss = self.loss(*self.batch()) / self.micro_batches
            scaler.scale(loss).backward()
        for optimizer in optimizers if self.unscales else ():
            scaler.unscale_(optimizer)
        if self.limit:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.limit)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            self.loss(*self.batch())
