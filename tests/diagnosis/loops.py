"""A small healthy loop for the tests to spoil, and what the report then says."""

import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift.advisor.findings import diagnose
from gradsift.store import locate, read_run


def batch(size=48):
    x = torch.randn(size, 10)
    return x, x[:, :3].argmax(1)


def network(*middle):
    torch.manual_seed(3)
    layers = nn.Linear(10, 40), nn.ReLU(), nn.Linear(40, 40), *middle, nn.Linear(40, 3)
    return nn.Sequential(*layers)


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def plain_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def alarms():
    found = diagnose(read_run(locate(None)))
    return [finding for finding in found if finding.severity != "info"]


def trained(model, steps=30, take=plain_step, optimizer=None, **options):
    """The warnings and errors of a profile."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    with gradsift.profile(model, optimizer, **options):
        for step in range(steps):
            take(model, optimizer, step)
    return alarms()
