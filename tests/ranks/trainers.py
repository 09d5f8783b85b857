"""`torchrun -m tests.ranks.trainers NAME` trains under a policy, and saves each rank's weights."""

import os
import sys
from pathlib import Path

import torch

from tests import zoo
from tests.ranks import scenarios

POLICY = scenarios.policy("magnitude")


def lightning(model):
    import lightning as L

    from gradsift.integrations.lightning import GradsiftCallback

    class Task(L.LightningModule):
        def training_step(self, ids, _):
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task()
    task.model = model
    L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=12,
        barebones=True,
        callbacks=[GradsiftCallback(POLICY)],
    ).fit(task, torch.utils.data.DataLoader(zoo.tokens()[0], 2))


def transformers(model):
    from transformers import Trainer, TrainingArguments

    from gradsift.integrations.transformers import GradsiftCallback

    options = TrainingArguments(
        "out",
        max_steps=12,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    data = [{"input_ids": ids, "labels": ids} for ids in zoo.tokens()[0]]
    Trainer(model, options, train_dataset=data, callbacks=[GradsiftCallback(POLICY)]).train()


if __name__ == "__main__":
    model = zoo.ZOO["llama"].new()
    globals()[sys.argv[1]](model)
    Path(f"weights.{os.environ['RANK']}").write_bytes(scenarios.weights(model).numpy().tobytes())
