"""One table of small models, each with a task that it can learn and the branches that it has."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.nn.functional as F
from torch import nn

from gradsift.demo.gpt import GPT

VOCABULARY, LENGTH, BATCH = 24, 8, 8


def vectors():
    x = torch.randn(BATCH, 12)
    return x, x[:, :4].argmax(1)


def images():
    y = torch.randint(3, (BATCH,))
    return torch.randn(BATCH, 3, 8, 8) + 0.3 * F.one_hot(y, 3)[..., None, None], y


def tokens():
    """Sequences that mostly count upwards, and each position's next token."""
    jumps = 1 + (torch.rand(BATCH, LENGTH + 1) < 0.2)
    ids = (torch.randint(VOCABULARY, (BATCH, 1)) + jumps.cumsum(1)) % VOCABULARY
    return ids[:, :-1], ids[:, 1:]


def mlp():
    # 80 × 80 is more than the profiler's sample.
    sizes = [nn.Linear(12, 80), nn.ReLU(inplace=True), nn.Linear(80, 80), nn.Tanh()]
    return nn.Sequential(*sizes, nn.Linear(80, 4))


def deep():
    layers = [part for _ in range(6) for part in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(nn.Linear(12, 64), *layers, nn.Linear(64, 4))


class BasicBlock(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.down = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.down(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 3)  # Registered first, run last.
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 16, 2))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(LENGTH, 16) * 0.1)
        self.embed = nn.Embedding(VOCABULARY, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids) + self.position))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.rnn = kind(16, 16, num_layers=2, batch_first=True)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def _transformers(model, config, **options):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return getattr(transformers, model)(getattr(transformers, config)(**sizes, **options))


def gpt2():
    ends = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return _transformers(
        "GPT2LMHeadModel", "GPT2Config", vocab_size=VOCABULARY, n_positions=LENGTH, **ends
    )


def llama():
    return _transformers(
        "LlamaForCausalLM",
        "LlamaConfig",
        vocab_size=VOCABULARY,
        intermediate_size=32,
        use_cache=False,
    )


def bert():
    return _transformers(
        "BertForTokenClassification",
        "BertConfig",
        vocab_size=VOCABULARY,
        num_labels=VOCABULARY,
        intermediate_size=32,
        max_position_embeddings=LENGTH,
    )


def vit():
    return _transformers(
        "ViTForImageClassification",
        "ViTConfig",
        image_size=8,
        patch_size=4,
        num_labels=3,
        intermediate_size=32,
    )


#: Version 5 renamed the modules of ViT.
TRANSFORMERS_4 = metadata.version("transformers").startswith("4.")
_VIT_BRANCHES = (
    ("vit.encoder.layer", "attention.output.dense", "output.dense")
    if TRANSFORMERS_4
    else ("vit.layers", "attention.o_proj", "mlp.fc2")
)


@dataclass(frozen=True)
class ModelCase:
    build: Callable
    batch: Callable
    branches: tuple = ()

    def new(self, seed=0):
        torch.manual_seed(seed)
        return self.build()

    def loss(self, model):
        x, y = self.batch()
        if x.is_floating_point():
            x = x.to(next(model.parameters()).dtype)
        output = model(x)
        logits = getattr(output, "logits", output)
        return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def _in_both(block, *ends):
    return tuple(f"{block}.{number}.{end}" for number in range(2) for end in ends)


ZOO = {
    "mlp": ModelCase(mlp, vectors),
    "resnet": ModelCase(ResNet, images, _in_both("blocks", "bn2")),
    "pre_ln": ModelCase(
        lambda: GPT(VOCABULARY, LENGTH, 16, 2), tokens, _in_both("blocks", "attn.proj", "mlp.down")
    ),
    "post_ln": ModelCase(PostNorm, tokens, _in_both("encoder.layers", "self_attn", "linear2")),
    "gru": ModelCase(lambda: Recurrent(nn.GRU), tokens),
    "lstm": ModelCase(lambda: Recurrent(nn.LSTM), tokens),
    "gpt2": ModelCase(gpt2, tokens, _in_both("transformer.h", "attn.c_proj", "mlp.c_proj")),
    "llama": ModelCase(
        llama, tokens, _in_both("model.layers", "self_attn.o_proj", "mlp.down_proj")
    ),
    "bert": ModelCase(
        bert, tokens, _in_both("bert.encoder.layer", "attention.output.dense", "output.dense")
    ),
    "vit": ModelCase(vit, images, _in_both(*_VIT_BRANCHES)),
}
#: A deep model with no residual connection, for the advisor to freeze.
DEEP = ModelCase(deep, vectors)
RESIDUAL = [name for name, case in ZOO.items() if case.branches]


def start(name, seed=0, lr=1e-3):
    """A case, a fresh model of it, and an optimizer."""
    model = ZOO[name].new(seed)
    return ZOO[name], model, torch.optim.AdamW(model.parameters(), lr)


def train(case, model, optimizer, steps, run=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = case.loss(model)
        loss.backward()
        optimizer.step()
        if run is not None:
            run.log(loss=loss)
