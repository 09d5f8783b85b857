"""Each function plants one fault in a healthy `Loop`, and returns what the report should say."""

import copy
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import lr_scheduler

FAULTS = {}


class Expected(NamedTuple):
    #: The first finding must be of one of these kinds.
    kinds: tuple
    #: And name this layer first, or be of this step, where the fault has one.
    layer: str | None = None
    step: int | None = None


def fault(title, only=None):
    def register(function):
        FAULTS[title] = function, only
        return function

    return register


class Apply(nn.Module):
    """A module with no weights."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def pick(loop, random):
    """A random linear or convolutional layer, other than the last."""
    kinds = nn.Linear, nn.Conv2d
    layers = [(name, one) for name, one in loop.model.named_modules() if isinstance(one, kinds)]
    # ViT reads its patch projection's weight from outside.
    return random.choice([pair for pair in layers[:-1] if "patch" not in pair[0]])


def follow(loop, random, *modules):
    """Put modules after a random layer. Returns the names of the layer and of the first one."""
    name, layer = pick(loop, random)
    loop.model.set_submodule(name, nn.Sequential(layer, *modules))
    return f"{name}.0", f"{name}.1"


def when(loop, random):
    return random.randrange(loop.steps // 3, 2 * loop.steps // 3)


def once(loop, random, function):
    """A module after a random layer that applies the function in one random step."""
    step = when(loop, random)
    _, name = follow(loop, random, Apply(lambda x: function(x) if loop.now == step else x))
    return Expected(("nonfinite",), name, step)


@fault("The log of a negative number")
def _(loop, random):
    return once(loop, random, torch.log)


@fault("Zero divided by zero")
def _(loop, random):
    return once(loop, random, lambda x: x.relu() / x.relu())


@fault("An exponential overflows")
def _(loop, random):
    return once(loop, random, lambda x: (100 + x.abs()).exp())


@fault("The gradient of a square root at zero")
def _(loop, random):
    return once(loop, random, lambda x: x + (x - x.detach()).square().sqrt())


class _BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * float("inf")


@fault("A custom backward gives infinity")
def _(loop, random):
    return once(loop, random, _BadBackward.apply)


@fault("A NaN in the input", only=("ResNet", "MLP", "ViT"))
def _(loop, random):
    step, batch = when(loop, random), loop.batch

    def spoilt():
        inputs, labels = batch()
        if loop.now == step:
            inputs[3, 0, 5, 5] = float("nan")
        return inputs, labels

    loop.batch = spoilt
    return Expected(("nonfinite",), step=step)


@fault("The optimizer makes a NaN")
def _(loop, random):
    step, (name, layer) = when(loop, random), pick(loop, random)
    loop.at[step].append(lambda: loop.optimizer.state[layer.weight]["exp_avg_sq"].fill_(-1))
    return Expected(("nonfinite",), name, step)


@fault("One batch has a huge loss")
def _(loop, random):
    step, logits = when(loop, random), loop.logits
    loop.logits = lambda inputs: logits(inputs) * (-5 if loop.now == step else 1)
    return Expected(("spike",), step=step)


@fault("One layer's gradient spikes, under clipping")
def _(loop, random):
    step, (name, layer) = when(loop, random), pick(loop, random)
    layer.weight.register_hook(lambda g: g * (200 / g.norm()) if loop.now == step else g)
    return Expected(("spike",), name, step)


@fault("Nine in ten ReLUs are dead")
def _(loop, random):
    def shift(x):
        dim = 1 if x.dim() == 4 else -1
        dead = torch.arange(x.shape[dim]) >= x.shape[dim] // 10
        return x - 100 * (dead[:, None, None] if dim == 1 else dead)

    return Expected(("dead_units",), follow(loop, random, Apply(shift), nn.ReLU())[0])


@fault("A tanh is saturated")
def _(loop, random):
    name, _ = follow(loop, random, Apply(lambda x: (3000 * x).tanh()))
    return Expected(("saturated_units",), name)


@fault("One layer starts 100,000 times too large")
def _(loop, random):
    name, layer = pick(loop, random)
    layer.weight.data *= 1e5
    return Expected(("growing_activations",), name)


@fault("An activation nears the limit of float16")
def _(loop, random):
    name, layer = pick(loop, random)
    size = layer.weight.shape[0]
    layer.bias = nn.Parameter(torch.zeros(size).index_fill(0, torch.tensor(0), 40_000.0))
    keep = (torch.arange(size) > 0).view(-1, *[1] * (layer.weight.dim() - 2))
    loop.model.set_submodule(name, nn.Sequential(layer, Apply(lambda x: x * keep)))
    loop.autocast, loop.scaler = torch.float16, torch.amp.GradScaler("cpu", 1024)
    return Expected(("near_fp16_limit",), f"{name}.0")


@fault("Gradients are never cleared")
def _(loop, random):
    loop.clears, loop.limit = False, random.choice([None, 1.0])
    return Expected(("never_cleared",))


@fault("Clipping before unscaling")
def _(loop, random):
    loop.scaler, loop.unscales = torch.amp.GradScaler("cpu", 2.0 ** random.randint(10, 16)), False
    return Expected(("clip_before_unscale",))


@fault("The scaler skips every update from some step on")
def _(loop, random):
    step = when(loop, random)
    _, name = follow(
        loop, random, Apply(lambda x: (x * 1e9).half().float() if loop.now >= step else x)
    )
    loop.scaler = torch.amp.GradScaler("cpu", 1024)
    return Expected(("scaler_skips",), name)


@fault("Left in eval mode after an evaluation")
def _(loop, random):
    follow(loop, random, nn.Dropout(0.1))
    loop.at[step := when(loop, random)].append(loop.evaluate)
    return Expected(("eval_mode",), step=step)


@fault("A softmax before cross_entropy")
def _(loop, random):
    name, head = [pair for pair in loop.model.named_modules() if isinstance(pair[1], nn.Linear)][-1]
    loop.model.set_submodule(name, nn.Sequential(head, nn.Softmax(-1)))
    return Expected(("double_softmax",), f"{name}.1")


@fault("A layer is replaced after the optimizer was built")
def _(loop, random):
    name, layer = pick(loop, random)
    loop.after_optimizer = lambda: loop.model.set_submodule(name, copy.deepcopy(layer))
    return Expected(("not_in_optimizer",), name)


class _InAList(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]

    def forward(self, x):
        return self.layers[0](x)


@fault("A layer is kept in a Python list")
def _(loop, random):
    name, layer = pick(loop, random)
    loop.model.set_submodule(name, _InAList(layer))
    return Expected(("unregistered",), name)


@fault("A layer's output is detached")
def _(loop, random):
    name, _ = follow(loop, random, Apply(torch.Tensor.detach))
    return Expected(("no_gradient",), name)


@fault("A schedule in epochs is stepped for each batch")
def _(loop, random):
    size = random.randint(2, 8)
    loop.schedule = lambda optimizer: lr_scheduler.StepLR(optimizer, size, 0.1)
    return Expected(("schedule_too_short",))


@fault("A cosine schedule runs past its end")
def _(loop, random):
    length = random.randint(10, 25)
    loop.schedule = lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)
    return Expected(("schedule_too_short",))


@fault("The learning rate is far too low")
def _(loop, random):
    loop.lr = 10 ** random.uniform(-9, -7)
    return Expected(("rate_too_low",))


@fault("The learning rate is far too high")
def _(loop, random):
    loop.lr = 10 ** random.uniform(-0.5, 0.5)
    return Expected(("update_too_large",))
