"""A small model as a policy sees it, and a run of it with no torch."""

from gradsift.policy import History, Schedule
from gradsift.records import Branch, Model, Parameter

LAYERS = ("stem", "blocks.1.up", "blocks.1.down", "blocks.10.up", "blocks.10.down", "head")
MODEL = Model(
    name="Net",
    parameters=tuple(Parameter(f"{layer}.weight", 4, trainable=True) for layer in LAYERS),
    modules=("", "blocks", "blocks.1", "blocks.10", *LAYERS),
    layers=LAYERS,
    branches=(Branch("blocks.1.down", (1, 2)), Branch("blocks.10.down", (3, 4))),
)


def simulate(chosen, norms, model=MODEL):
    """Each step's plan, in a run whose gradient norms are these."""
    schedule, history = Schedule(chosen, model, len(norms)), History.empty(len(LAYERS))
    plans = []
    for step, row in enumerate(norms):
        plans.append(schedule.at(step, history))
        read = schedule.norms_to_read(step) - plans[-1].skipped
        schedule.read_norms(step, history, {number: row[number] for number in read})
    return plans
