"""A standard profile's memory, disk and accuracy, and how much backward time it places. Linux only.

Memory is the extra that malloc has handed out, over the same run unwatched.

With --worst-steps, it shows the time and the extra resident memory of each kind of instrumented
step instead, on loops that make those steps costly. That mode downloads distilgpt2.
"""

import argparse
import ctypes
import gc
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tasks.workloads import WORKLOADS

import gradsift
from gradsift.demo.gpt import GPT


class Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def allocated():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    info = mallinfo()
    return info.field4 + info.field7  # In maps of their own, and in the heap.


def resident_peak(reset=False):
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def load_libraries(db):
    """They load once in a process, whatever the model, so a throwaway profile comes first."""
    with gradsift.profile(
        small := torch.nn.Linear(1, 1), sgd := torch.optim.SGD(small.parameters()), db=f"{db}.first"
    ):
        for _ in range(3):
            small(torch.ones(1)).sum().backward()
            sgd.step()


def memory(workload, steps, db):
    """Bytes held between steps, and the highest peak of a step, which is a probed one."""
    torch.manual_seed(0)
    load_libraries(db)
    training = WORKLOADS[workload]()
    for _ in range(3):
        training.step()
    resident_peak(reset=True)
    training.step()
    gc.collect()
    plain, plain_peak = allocated(), resident_peak()
    held = peak = 0
    with gradsift.profile(training.model, training.optimizer, db=db, steps=steps) as run:
        for step in range(steps):
            resident_peak(reset=True)
            run.log(loss=training.step())
            peak = max(peak, resident_peak() - plain_peak)
            if step != 1 and step < steps - 1:
                held = max(held, allocated() - plain)
    return held, peak, len(list(training.model.parameters()))


def cosine_error(workload, steps, db):
    training = WORKLOADS[workload]()
    pair = (training.model, training.optimizer)
    with (
        gradsift.profile(*pair, db=db) as sampled,
        gradsift.profile(*pair, db=db, detail="full") as exact,
    ):
        for _ in range(steps):
            training.step()
    ours, truth = (gradsift.load(db, run=run.id).frame("gradients") for run in (sampled, exact))
    large = [
        name for name, parameter in training.model.named_parameters() if parameter.numel() > 4096
    ]
    return (ours["cosine"] - truth["cosine"])[ours["parameter"].isin(large)].abs().quantile(0.95)


def accumulating(micro_batches=64):
    model = GPT(256, 32, 64, 6)
    ids = torch.randint(256, (2, 33))
    return model, micro_batches, lambda: next_token_loss(model(ids[:, :-1]), ids)


def long_gru(length=1000):
    model = torch.nn.GRU(32, 32)
    inputs = torch.randn(length, 8, 32)
    return model, 1, lambda: model(inputs)[0].square().mean()


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    ids = torch.randint(model.config.vocab_size, (2, 65))
    return model, 1, lambda: next_token_loss(model(ids[:, :-1], use_cache=False).logits, ids)


def next_token_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


HARD_LOOPS = {"accumulating": accumulating, "long_gru": long_gru, "distilgpt2": distilgpt2}
#: What a standard profile does in its first steps.
FIRST_STEPS = {"structure": 0, "kernels": 6, "timings": 2, "probe": 3}


def worst_steps(loop, db):
    """The seconds of a plain step, then each instrumented step's seconds and extra peak bytes."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    load_libraries(db)
    model, micro_batches, loss = HARD_LOOPS[loop]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        ctypes.CDLL(None).malloc_trim(0)  # So that no step hides in what an earlier one freed.
        resident_peak(reset=True)
        start = time.perf_counter()
        optimizer.zero_grad()
        for _ in range(micro_batches):
            loss().backward()
        optimizer.step()
        return time.perf_counter() - start, resident_peak()

    seconds, peaks = zip(*[step() for _ in range(4)][1:], strict=True)
    with gradsift.profile(model, optimizer, db=db):
        steps = [step() for _ in range(1 + max(FIRST_STEPS.values()))]
    watched = [steps[number] for number in FIRST_STEPS.values()]
    return statistics.median(seconds), [(took, peak - max(peaks)) for took, peak in watched]


def show_worst_steps(loops):
    for loop in loops:
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1) as fresh,
        ):
            plain, watched = fresh.apply(worst_steps, (loop, Path(folder) / "runs.db"))
        parts = (
            f"{kind} {took:.2f} s {peak / 1e6:+.0f} MB"
            for kind, (took, peak) in zip(FIRST_STEPS, watched, strict=True)
        )
        print(f"{loop}: plain {plain:.2f} s, {', '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--worst-steps", action="store_true")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--exact-steps", type=int, default=101)
    options = parser.parse_args()
    if options.worst_steps:
        show_worst_steps(options.workloads or HARD_LOOPS)
        return
    for workload in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder) / "runs.db"
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                held, peak, tensors = fresh.apply(memory, (workload, options.steps, db))
            disk = db.stat().st_size / tensors / options.steps
            timed = gradsift.load(db).frame("steps")
            placed = 1 - timed["unplaced_ms"].sum() / timed["backward_ms"].sum()
            error = cosine_error(workload, options.exact_steps, db)
        print(
            f"{workload}: {held / tensors / 1e3:.0f} KB for each of {tensors} tensors, "
            f"probe peak {peak / 1e6:+.0f} MB, {disk:.0f} bytes for a tensor and step, "
            f"cosine within {error:.3f}, {placed:.1%} of backward time placed",
            flush=True,
        )


if __name__ == "__main__":
    main()
