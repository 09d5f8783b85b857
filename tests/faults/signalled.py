"""`python signalled.py` runs each scenario in a process of its own, and prints how each ended."""

import asyncio
import ctypes
import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import gradsift
from gradsift.attach.lifecycle import sigterm

STEPS = 7


def start(attach=gradsift.profile, **options):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = attach(model, optimizer, **options)

    def train(steps=STEPS):
        for _ in range(steps):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    train()
    return run, train


def send(number):
    os.kill(os.getpid(), number)
    time.sleep(0.1)


def default():
    with start()[0]:
        send(signal.SIGTERM)
        time.sleep(30)


def applied():
    policy = gradsift.Policy(format=1, rules=())
    with start(gradsift.apply, policy=policy)[0]:
        send(signal.SIGTERM)
        time.sleep(30)


def stuck_in_c():
    """As in a collective that hangs: no Python handler can run."""
    sigterm._MAIN_THREAD_WAIT_S = 0.2
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    with start()[0]:
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.3, send, [signal.SIGTERM]).start()
        libc.pthread_mutex_lock(mutex)


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with start()[0]:
            send(signal.SIGINT)
    except KeyboardInterrupt:
        sys.exit(130)


def handler_exits():
    signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(3))
    with start()[0]:
        assert signal.getsignal(signal.SIGTERM) is handler
        send(signal.SIGTERM)


def handler_trains_on():
    """It is set later, and calls the one before it, as Lightning's does."""
    run, train = start()
    received = []
    earlier = signal.signal(signal.SIGTERM, lambda *given: received.append(earlier(*given)))
    with run:
        send(signal.SIGTERM)
        train(2)
    send(signal.SIGTERM)
    assert len(received) == 2


def handler_passes_it_back():
    run, _ = start()

    def handler(*_):
        Path("saved").touch()
        signal.signal(signal.SIGTERM, earlier)
        send(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, handler)
    with run:
        send(signal.SIGTERM)


def ignored():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with start()[0]:
        send(signal.SIGTERM)


def set_in_c():
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGTERM), libc.getpid)
    with start()[0]:
        send(signal.SIGTERM)


def event_loop():
    async def main():
        received = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, received.set)
        for _ in range(2):
            with start()[0]:
                send(signal.SIGUSR1)
                await asyncio.wait_for(received.wait(), 20)
                received.clear()

    asyncio.run(main())


def after_the_run():
    start()[0].close()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == -1
    send(signal.SIGTERM)


def child_terminated():
    """A forked child's SIGTERM is not its parent's."""
    sigterm._MAIN_THREAD_WAIT_S = 0.0
    with start()[0]:
        for _ in range(5):
            if not (child := os.fork()):
                time.sleep(30)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        list(DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))
        time.sleep(0.3)


def dashboard_created():
    from gradsift.dashboard.server import create_app

    create_app(Path("other.db"))
    default()


SCENARIOS = [default, applied, stuck_in_c, ctrl_c, handler_exits, handler_trains_on]
SCENARIOS += [
    handler_passes_it_back,
    ignored,
    set_in_c,
    event_loop,
    after_the_run,
    child_terminated,
]
SCENARIOS += [dashboard_created]

if __name__ == "__main__":
    torch.set_num_threads(1)
    # So each scenario also shows that a child, forked after a profile, exits as usual.
    start(db="warm.db")[0].close()
    codes = {}
    gc.freeze()  # For a quicker exit.
    for scenario in SCENARIOS:
        if not (pid := os.fork()):
            signal.alarm(60)
            os.environ["GRADSIFT_DB"] = f"{scenario.__name__}.db"
            scenario()
            sys.exit()
        codes[scenario.__name__] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    print(json.dumps(codes))
