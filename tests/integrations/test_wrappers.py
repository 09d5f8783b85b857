"""Trainers that wrap the model, or that move their checkpoints, without telling a callback."""

import copy
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import gradsift
from gradsift.integrations.transformers import GradsiftCallback
from tests.command import cli
from tests.integrations.test_frameworks import (
    RULES,
    STEPS,
    InOrder,
    Model,
    assert_same_weights,
    with_trainer,
)


@pytest.fixture
def two_gpus(monkeypatch):
    """`DataParallel` makes its real replicas, and runs them in threads, but all on the CPU."""

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    def forward(self, ids):
        replicas = self.replicate(self.module, [0, 1])
        with ThreadPoolExecutor(2) as threads:
            parts = threads.map(lambda replica, part: replica(part), replicas, ids.chunk(2))
        return {"loss": torch.stack([part["loss"] for part in parts])}

    replicating = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(nn.DataParallel, "forward", forward)
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)


def test_a_trainer_on_two_gpus_gets_its_statistics_and_the_same_weights(two_gpus):
    with mock.patch.object(GradsiftCallback, "on_train_begin", return_value=None):
        expected = with_trainer(None)
    assert_same_weights(with_trainer(None), expected)
    run = gradsift.load()
    assert (run.status, run.steps) == ("finished", STEPS)
    assert run.frame("gradients").parameter.nunique() == len([*expected.parameters()])
    assert "DataParallel trains copies" in cli("report")


def test_a_trainer_on_two_gpus_is_told_why_it_takes_no_policy(two_gpus, policy):
    before = copy.deepcopy(model := Model())
    with pytest.raises(gradsift.GradsiftError, match="DataParallel trains copies"):
        with_trainer(policy({"kind": "freeze", **RULES["freeze"]}), model=model)
    assert_same_weights(model, before)


def test_a_trial_of_a_hyperparameter_search_resumes_from_its_own_folder(policy):
    warnings.filterwarnings("ignore", ".*guard held")
    chosen = policy({"kind": "magnitude", **RULES["magnitude"]})
    choose_folder = InOrder._get_output_dir

    def as_in_a_search(trainer, trial):
        with mock.patch.object(trainer, "hp_search_backend", "optuna"):
            return choose_folder(trainer, types.SimpleNamespace(number=7))

    with mock.patch.object(InOrder, "_get_output_dir", as_in_a_search):
        whole = with_trainer(chosen)
    assert_same_weights(with_trainer(chosen, resume="saved/run-7/checkpoint-4"), whole)
