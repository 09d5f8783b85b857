"""Each function sets up a healthy run, of which the report must say nothing bad."""

import copy

import torch
import torch.nn.functional as F
from diagnosed.loop import ARCHITECTURES, OTHERS, Loop, images, mlp, next_characters
from tasks import long
from torch import nn
from torch.optim import lr_scheduler
from transformers import get_cosine_schedule_with_warmup

HEALTHY = {}
STEPS = 400


def healthy(title, architecture, steps=STEPS):
    def register(set_up):
        def make(seed):
            set_up(loop := Loop(architecture, seed, steps))
            return loop

        HEALTHY[title] = make

    return register


for _name in ARCHITECTURES | OTHERS:
    healthy(f"A plain {_name}", _name)(lambda loop: None)


@healthy("A long warm-up, then a cosine to zero", "Llama")
def _(loop):
    loop.schedule = lambda one: get_cosine_schedule_with_warmup(one, STEPS // 3, STEPS)


@healthy("A profile that ends inside the warm-up", "GPT", 150)
def _(loop):
    loop.schedule = lambda one: get_cosine_schedule_with_warmup(one, 10_000, 100_000)


@healthy("SGD with momentum and two decays, unclipped", "ResNet")
def _(loop):
    loop.limit = None
    loop.optimizers = lambda: [torch.optim.SGD(loop.model.parameters(), 0.05, 0.9)]
    loop.schedule = lambda one: lr_scheduler.MultiStepLR(one, [STEPS // 2, 3 * STEPS // 4])


@healthy("Cosine with warm restarts", "MLP")
def _(loop):
    loop.schedule = lambda one: lr_scheduler.CosineAnnealingWarmRestarts(one, 60)


@healthy("Float16 with a gradient scaler", "GPT", 150)
def _(loop):
    loop.autocast, loop.scaler = torch.float16, torch.amp.GradScaler("cpu", 2.0**24)


@healthy("Bfloat16, with accumulation", "Llama", 150)
def _(loop):
    loop.autocast, loop.micro_batches = torch.bfloat16, 3


@healthy("An evaluation every 20 steps", "BERT")
def _(loop):
    for step in range(20, STEPS, 20):
        loop.at[step] += [loop.evaluate, loop.model.train]


@healthy("Staged unfreezing, with batch norms in eval mode", "ResNet")
def _(loop):
    loop.model[:-1].requires_grad_(False)
    for stage, part in enumerate(reversed(loop.model[:6]), 1):
        loop.at[50 * stage].append(part.requires_grad_)
    for module in loop.model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)


@healthy("Batches of four", "MLP", 1000)
def _(loop):
    loop.lr, loop.limit, loop.batch = 5e-4, None, lambda: images(4)


@healthy("Fitting 256 images until the loss is nearly zero", "MLP", 1000)
def _(loop):
    pixels, labels = images(256)
    loop.limit = None
    loop.batch = lambda: (pixels[picked := torch.randint(256, (32,))], labels[picked])


@healthy("Distillation from a teacher in eval mode", "ViT")
def _(loop):
    teacher = Loop("MLP", 0, 200)
    teacher.train(lambda *_: torch.enable_grad())
    teacher.model.eval().requires_grad_(False)
    loop.loss = lambda x, _: F.cross_entropy(loop.logits(x), teacher.model(x).softmax(-1))


@healthy("Two optimizers for one model", "GPT")
def _(loop):
    matrices = [one for one in loop.model.blocks.parameters() if one.dim() == 2]
    rest = [one for one in loop.model.parameters() if id(one) not in map(id, matrices)]
    loop.optimizers = lambda: [torch.optim.RMSprop(matrices, 2e-4), torch.optim.AdamW(rest, 2e-3)]


class Mixture(nn.Module):
    """Sends each token to one of 16 feed-forward layers, and only rarely to most of them."""

    def __init__(self, feed_forward, width):
        super().__init__()
        self.router = nn.Linear(width, 16)
        self.router.bias.data = -0.7 * torch.arange(16.0)
        self.parts = nn.ModuleList(copy.deepcopy(feed_forward) for _ in range(16))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            out[chosen == number] = self.parts[number](x[chosen == number])
        return out * weights[..., None]


@healthy("A mixture of experts", "GPT")
def _(loop):
    loop.batch = lambda: next_characters(4)
    for block in loop.model.blocks:
        block.mlp = Mixture(block.mlp, 48)


@healthy("A GAN", "MLP")
def _(loop):
    critic = nn.Sequential(nn.Linear(196, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    generator = nn.Sequential(*mlp()[1:-1], nn.Linear(128, 196), nn.Tanh())
    loop.model = nn.ModuleDict({"critic": critic, "generator": generator})
    loop.optimizers = lambda: [
        torch.optim.Adam(one.parameters(), 2e-4, (0.5, 0.999)) for one in (critic, generator)
    ]

    def step(optimizers):
        real, fake = images()[0].flatten(1) / 2, generator(torch.randn(32, 196))
        optimizers[0].zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()

    loop.step = step


class _Pretrained:
    """One of the fine-tunes of `benchmarks/advice.py`."""

    def __init__(self, build, lr, seed):
        self._training = build(150, seed, lr)

    def train(self, attach):
        with attach(self._training.model, self._training.optimizer):
            for _ in range(self._training.steps):
                self._training.step()


HEALTHY["MiniLM, fine-tuned"] = lambda seed: _Pretrained(long.finetune, 2e-5, seed)
HEALTHY["MiniLM with LoRA"] = lambda seed: _Pretrained(long.lora, 1e-3, seed)
