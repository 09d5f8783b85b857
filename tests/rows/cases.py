"""Small models whose batches have zero rows, and a way to see the products that really run."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from gradsift.demo.gpt import GPT
from tests import zoo

LENGTHS = torch.tensor([8, 2, 3, 5, 1, 4, 6, 3])
#: Half of the positions.
REAL = torch.arange(zoo.LENGTH) < LENGTHS[:, None]


class Padded(zoo.ModelCase):
    """For a causal model, or one that takes an attention mask."""

    def loss(self, model):
        x, y = self.batch()
        real = REAL.to(x.device, non_blocking=True)
        masked = hasattr(model, "config") or hasattr(getattr(model, "module", None), "config")
        output = model(x, attention_mask=real) if masked else model(x)
        logits = getattr(output, "logits", output).float()
        return F.cross_entropy(logits.flatten(0, 1), y.masked_fill(~real, -100).flatten())


class TiedHead(nn.Module):
    """Its head is no module, and its attention multiplies by parts of one weight."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(zoo.VOCABULARY, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + self.attention(x, x, x, key_padding_mask=~REAL, need_weights=False)[0]
        return x @ self.embed.weight.T


def lora():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return inject_adapter_in_model(config, zoo.llama())


CASES = {
    **{name: Padded(zoo.ZOO[name].build, zoo.tokens) for name in ("gpt2", "llama", "bert")},
    "pre_ln": Padded(lambda: GPT(zoo.VOCABULARY, zoo.LENGTH, 16, 2), zoo.tokens),
    "lora": Padded(lora, zoo.tokens),
    "tied": Padded(TiedHead, zoo.tokens),
}


@dataclass
class Products:
    #: Of the matrix products that the processor really ran.
    flops: int = 0


@contextlib.contextmanager
def products_run():
    found = Products()
    with torch.profiler.profile(with_flops=True) as traced:
        yield found

    def holds_product(event):
        return any(one.name == "aten::mm" or holds_product(one) for one in event.cpu_children)

    products = (event for event in traced.events() if event.name == "aten::mm")
    found.flops = sum(event.flops for event in products if not holds_product(event))


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
