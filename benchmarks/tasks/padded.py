"""Fine-tunes whose batches are padded to their longest text."""

import functools

import torch
import torch.nn.functional as F
from tasks.long import IGNORED, MixedPrecision, split
from tasks.short import TOPICS, Supervised, Task, TopicClassifier, ten_topics, topic_tokens

DISTILGPT2 = "distilbert/distilgpt2"
TOKENS, HELD_OUT = 64, 500


def _grow_heap():
    """With changing shapes the heap would go on growing, and its page faults slow some run."""
    torch.ones(1 << 29)


class Padded(Supervised):
    """The data is padded to `TOKENS`, and each batch is cut down to its longest text."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        _grow_heap()

    def loss(self, ids, labels):
        longest = int((ids != 0).sum(1).max())
        return self.padded_loss(ids[:, :longest], labels)

    def padded_loss(self, ids, labels):
        return F.cross_entropy(self.model(ids), labels)


def _topics():
    train, rest = topic_tokens(TOKENS)
    return train, [part[:HELD_OUT] for part in rest]


def _classifier(seed):
    torch.manual_seed(seed)
    return TopicClassifier(len(TOPICS))


def minilm(steps, seed, lr):
    return Padded(_classifier(seed), _topics(), steps, seed, lr, batch=16)


def minilm_bfloat16(steps, seed, lr):
    return Padded(MixedPrecision(_classifier(seed)), _topics(), steps, seed, lr, batch=16)


def minilm_lora(steps, seed, lr):
    from peft import LoraConfig, inject_adapter_in_model

    model = _classifier(seed)
    inject_adapter_in_model(LoraConfig(r=8, target_modules=["query", "value"]), model.bert)
    return Padded(model, _topics(), steps, seed, lr, batch=16)


@functools.cache
def _answer_data():
    """A fortune's first half is the prompt, and the rest is the answer. Ids are one too high."""
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(DISTILGPT2)
    texts = tokenize(list(ten_topics()), truncation=True, max_length=TOKENS - 1)["input_ids"]
    ids = torch.zeros(len(texts), TOKENS, dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for row, text in enumerate(texts):
        whole, prompt = torch.tensor([*text, tokenize.eos_token_id]), len(text) // 2
        ids[row, : len(whole)] = whole + 1
        labels[row, prompt : len(whole)] = whole[prompt:]
    return split(ids, labels, 100)


class Answers(Padded):
    def padded_loss(self, ids, labels):
        labels = labels[:, : ids.shape[1]].contiguous()
        return self.model((ids - 1).clamp(min=0), attention_mask=ids != 0, labels=labels).loss


def distilgpt2(steps, seed, lr):
    from transformers import AutoModelForCausalLM

    data = _answer_data()
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(DISTILGPT2, use_cache=False).train()
    return Answers(model, data, steps, seed, lr, batch=8)


#: For the `rows` rule alone.
PADDED = {
    "padded_minilm": Task(minilm, 50, 2e-4),
    "padded_distilgpt2": Task(distilgpt2, 25, 5e-5),
    "padded_bfloat16": Task(minilm_bfloat16, 50, 2e-4),
    "padded_lora": Task(minilm_lora, 30, 4e-3),
}
#: For that rule with the advisor's others.
PADDED_FINETUNE = {"padded": Task(minilm, 300, 2e-4)}
