"""Profile a LoRA model with gradient checkpointing under Trainer, then apply the advice."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import gradsift
from gradsift.demo.text import python_reference
from gradsift.integrations.transformers import GradsiftCallback

STEPS = 60
text = python_reference()
examples = [{"input_ids": ids, "labels": ids} for ids in text.train.unfold(0, 32, 32)]


def train(callback):
    torch.manual_seed(0)
    # Your own would come from AutoModelForCausalLM.from_pretrained.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=text.vocabulary, num_hidden_layers=4, **sizes))
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            learning_rate=3e-3,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            logging_steps=5,
            save_strategy="no",
            report_to="none",
        )
        Trainer(model, arguments, train_dataset=examples, callbacks=[callback]).train()


train(GradsiftCallback(name="profiled"))
train(GradsiftCallback(gradsift.recommend(total_steps=STEPS), name="faster"))
