"""Threads that each train their own model under their own run do not disturb each other."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.compat import kineto
from gradsift.store import locate, read_run
from tests.reference import Reference, assert_matches

STEPS, SEEDS = 12, (1, 2, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn = nn.Linear(4, 8), nn.GRU(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.last = nn.Linear(8, 1)

    def forward(self, x):
        x = self.rnn(self.first(x))[0]
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Job:
    """It draws from a generator of its own, so that its weights do not depend on the others."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.name, self.model = f"job-{seed}", Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.seen = Reference(self.model)
        self.generator = torch.Generator().manual_seed(seed)
        self.clips = seed == SEEDS[0]

    def train(self, wait=lambda: None):
        for _ in range(STEPS):
            wait()
            self.optimizer.zero_grad()
            loss = self.model(torch.randn(3, 2, 4, generator=self.generator)).square().mean()
            wait()
            loss.backward()
            wait()
            if self.clips:
                nn.utils.clip_grad_value_(self.model.parameters(), 100.0)
            wait()
            self.seen.gradients()
            self.optimizer.step()
            self.seen.updated()

    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


def together(attach, *, attach_first=False, in_step=True):
    """With `in_step`, the threads start each part of each step at the same moment."""
    jobs, barrier = [Job(seed) for seed in SEEDS], threading.Barrier(len(SEEDS), timeout=60)

    def work(job):
        torch.set_num_threads(1)  # It is set by thread, and changes how sums round.
        try:
            barrier.wait()
            with contextlib.nullcontext() if attach_first else attach(job):
                job.train(barrier.wait if in_step else lambda: None)
        except threading.BrokenBarrierError:
            pass
        except BaseException:
            barrier.abort()
            raise

    interval = sys.getswitchinterval()
    with contextlib.ExitStack() as stack:
        for job in jobs if attach_first else ():
            stack.enter_context(attach(job))
        stack.callback(sys.setswitchinterval, interval)
        sys.setswitchinterval(1e-5)
        list(stack.enter_context(ThreadPoolExecutor(len(jobs))).map(work, jobs))
    return jobs


def alone(attach):
    jobs = [Job(seed) for seed in SEEDS]
    for job in jobs:
        with attach(job):
            job.train()
    return jobs


WAYS = [{}, {"attach_first": True}, {"in_step": False}]
IDS = ["in_step", "attached_by_the_main_thread", "free"]


@pytest.mark.parametrize("way", WAYS, ids=IDS)
def test_profiles_in_threads_are_right_and_change_nothing(way):
    plain = alone(lambda _: contextlib.nullcontext())
    watched = together(
        lambda job: gradsift.profile(job.model, job.optimizer, name=job.name, detail="full"), **way
    )
    for job, expected in zip(watched, plain, strict=True):
        assert job.weights() == expected.weights()
        assert_matches(gradsift.load(run=job.name), expected.seen)
        data = read_run(locate(None), job.name)
        assert data.info.notes == ()
        assert len(data.model.branches) == 2
        assert len(data.probes) == 1
        assert {step.clipped for step in data.steps} == {False if job.clips else None}
        products = [one for one in data.kernels if (one.layer, one.kernel) == ("last", "aten::mm")]
        assert (
            [one.calls for one in products] == [2] * len({one.step for one in data.kernels}) != []
        )


@pytest.mark.parametrize("way", WAYS, ids=IDS)
def test_policies_in_threads_give_the_weights_that_they_give_alone(way, policy):
    chosen = policy(
        {"kind": "freeze", "layers": "first"},
        {"kind": "branch_drop", "rate": 0.5, "layers": "blocks"},
        {"kind": "periodic", "layers": "last", "skip_every": 2},
        {"kind": "highway", "layers": "rnn", "k": 1},
    )

    def attach(job):
        return gradsift.apply(job.model, job.optimizer, chosen, total_steps=STEPS, name=job.name)

    expected = [job.weights() for job in alone(attach)]
    assert [job.weights() for job in together(attach, **way)] == expected


def test_kernels_are_traced_a_step_later_while_another_run_traces_its_own():
    job = Job(1)
    with gradsift.profile(job.model, job.optimizer):
        for step in range(5):
            with kineto.IN_USE if step == 1 else contextlib.nullcontext():
                job.model(torch.ones(3, 2, 4)).sum().backward()
            job.optimizer.step()
    assert set(gradsift.load().frame("kernels")["step"]) == {3}


def test_another_threads_hooks_do_not_stop_a_probe():
    def hook_many():
        for _ in range(5000):  # Each thread numbers its nodes from zero.
            (torch.ones(1, requires_grad=True) * 2).register_hook(print)

    def work():
        job = Job(1)
        with gradsift.profile(job.model, job.optimizer):
            for step in range(4):
                loss = job.model(torch.ones(3, 2, 4)).sum()
                if step == 3:
                    with ThreadPoolExecutor(1) as other:
                        other.submit(hook_many).result()
                loss.backward()
                job.optimizer.step()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert len(read_run(locate(None)).probes) == 1
