"""The training runs on which the advisor's recommendations are tested.

The data sets are Debian's `fortunes` and `dataset-fashion-mnist`, and Python's standard library.
"""

import functools
import re
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from tasks.short import FORTUNES, MINILM, Supervised, Task, TopicClassifier, fashion, require
from tasks.workloads import Block
from torch import nn

from gradsift.demo.gpt import GPT

DINOV2 = "facebook/dinov2-small"
MARKS = ("", ",", ".", "?", "!", ":", ";")
IGNORED = -100
TOKENS, BYTES = 24, 32


class MixedPrecision(nn.Module):
    """Runs a model in bfloat16, as most fine-tunes do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(inputs).float()


def split(inputs, labels, held_out):
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    return [(inputs[part], labels[part]) for part in (order[held_out:], order[:held_out])]


@functools.cache
def _topics():
    """Each distinct fortune, with the number of its file. Only files of 200 or more count."""
    require(FORTUNES, "fortunes")
    files = [file.with_suffix("") for file in sorted(FORTUNES.glob("*.dat"))]
    topics = [file.read_text("utf-8", "replace").split("\n%\n") for file in files]
    return {
        " ".join(text.split()): label
        for label, texts in enumerate(texts for texts in topics if len(texts) >= 200)
        for text in texts
        if text.strip()
    }


def _tokenized(texts, **options):
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(MINILM)
    return tokenize(texts, padding=True, truncation=True, max_length=TOKENS, **options)


@functools.cache
def _topic_data():
    ids = torch.tensor(_tokenized(list(_topics()))["input_ids"])
    return split(ids, torch.tensor(list(_topics().values())), 2000)


def finetune(steps, seed, lr):
    data = _topic_data()
    torch.manual_seed(seed)
    model = MixedPrecision(TopicClassifier(len(set(_topics().values()))))
    return Supervised(model, data, steps, seed, lr, batch=16)


@functools.cache
def _punctuation_data():
    """Words without punctuation. A word's last token is labelled with the mark that followed it."""
    texts = [re.findall(r"([\w']+)([,.?!:;]?)", text) for text in _topics()]
    texts = [words for words in texts if words]
    found = _tokenized([[word for word, _ in words] for words in texts], is_split_into_words=True)
    labels = torch.full((len(texts), TOKENS), IGNORED)
    for row, words in enumerate(texts):
        lasts = {word: place for place, word in enumerate(found.word_ids(row)) if word is not None}
        for word, place in lasts.items():
            labels[row, place] = MARKS.index(words[word][1])
    return split(torch.tensor(found["input_ids"]), labels, 2000)


class Punctuator(nn.Module):
    def __init__(self):
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModel

        super().__init__()
        bert = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train()
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.bert = inject_adapter_in_model(lora, bert)
        self.head = nn.Linear(bert.config.hidden_size, len(MARKS))

    def forward(self, ids):
        mask = ids != self.bert.config.pad_token_id
        return self.head(self.bert(ids, attention_mask=mask).last_hidden_state).transpose(1, 2)


def lora(steps, seed, lr):
    data = _punctuation_data()
    torch.manual_seed(seed)
    return Supervised(MixedPrecision(Punctuator()), data, steps, seed, lr, batch=16)


def _convolutions(widths):
    return nn.Sequential(
        nn.Conv2d(1, widths[0], 3, 2, 1, bias=False),
        nn.BatchNorm2d(widths[0]),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def resnet(steps, seed, lr):
    torch.manual_seed(seed)
    model = _convolutions([16, 16, 16, 32, 32, 64, 64]).append(nn.Linear(64, 10))
    return Supervised(model, fashion(), steps, seed, lr, batch=32)


def _next_bytes(texts):
    """Windows of bytes, and each position's next byte. The last 3% of each text is held out."""
    train = b"".join(text[: -len(text) // 33] for text in texts)
    held_out = b"".join(text[-len(text) // 33 :] for text in texts)
    windows = (
        torch.tensor(list(part)).clamp(max=127).unfold(0, BYTES + 1, BYTES)
        for part in (train, held_out)
    )
    return [(part[:, :-1], part[:, 1:]) for part in windows]


@functools.cache
def _fortune_bytes():
    require(FORTUNES, "fortunes")
    return _next_bytes([f.with_suffix("").read_bytes() for f in sorted(FORTUNES.glob("*.dat"))])


class ByteGPT(GPT):
    def forward(self, ids):
        return super().forward(ids).transpose(1, 2)


def gpt(steps, seed, lr):
    torch.manual_seed(seed)
    return Supervised(ByteGPT(128, BYTES, 64, 6), _fortune_bytes(), steps, seed, lr, batch=16)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = _convolutions([16, 16, 32, 64])
        self.classes = nn.Linear(64, 10)
        self.pixels = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 28 * 28))

    def forward(self, images):
        features = self.trunk(images)
        return self.classes(features), self.pixels(features)


class ClassesAndPixels(Supervised):
    """Classifies each image, and reconstructs it."""

    def loss(self, inputs, labels):
        logits, pixels = self.model(inputs)
        return F.cross_entropy(logits, labels) + F.mse_loss(pixels, inputs.flatten(1))


def two_losses(steps, seed, lr):
    torch.manual_seed(seed)
    return ClassesAndPixels(TwoHeads(), fashion(), steps, seed, lr, batch=32)


class ImageClassifier(nn.Module):
    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.vit = AutoModel.from_pretrained(DINOV2).train()
        self.head = nn.Linear(self.vit.config.hidden_size, 10)

    def forward(self, images):
        pixels = F.interpolate(images, 56, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.vit(pixels).pooler_output)


def dinov2(steps, seed, lr):
    train, held_out = fashion()
    torch.manual_seed(seed)
    data = train, [part[:2000] for part in held_out]
    return Supervised(MixedPrecision(ImageClassifier()), data, steps, seed, lr, batch=16)


@functools.cache
def _python_bytes():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return _next_bytes([re.sub(rb"  +", b" ", file.read_bytes()) for file in files])


class ByteNeoX(nn.Module):
    def __init__(self):
        from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
        config = GPTNeoXConfig(vocab_size=128, num_attention_heads=4, use_cache=False, **sizes)
        self.neox = GPTNeoXForCausalLM(config)

    def forward(self, ids):
        return self.neox(ids).logits.transpose(1, 2)


def neox(steps, seed, lr):
    torch.manual_seed(seed)
    return Supervised(ByteNeoX(), _python_bytes(), steps, seed, lr, batch=16)


#: The advisor was fitted on these.
FITTED = {
    "finetune": Task(finetune, 625, 2e-4),
    "lora": Task(lora, 625, 4e-3),
    "resnet": Task(resnet, 6000, 5e-3),
    "gpt": Task(gpt, 4000, 4e-3),
    "two_losses": Task(two_losses, 4000, 5e-3),
}
#: These were first run once it was finished.
UNSEEN = {
    "dinov2": Task(dinov2, 625, 1.25e-5),
    "neox": Task(neox, 4000, 4e-3),
}
