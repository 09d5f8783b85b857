"""Tells the user, once each, of the ways in which a run is not what its policy expects."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.optim import Optimizer

from gradsift.errors import warn


class RunWarnings:
    """Gives each message once, and notes it in the stored run."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._given: set[str] = set()

    def once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            self._note(message)
            warn(message)

    def of_no_training_pass(self) -> None:
        self.once(
            "The loop calls backward() with inputs= or create_graph=True. A policy changes only "
            "plain calls of backward(), so nothing is skipped in those steps."
        )

    def if_past_the_end(self, step: int, total_steps: int) -> None:
        if 0 < total_steps <= step:
            self.once(
                f"The run has gone past total_steps={total_steps}, so rules that start at a share "
                "of the run began too early. Pass the number of optimizer steps in the whole run "
                "as total_steps."
            )

    def if_already_trained(self, optimizers: Iterable[Optimizer]) -> None:
        # Adagrad fills its state at once, with a step count of zero.
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        if any(state and float(state.get("step", 1)) for state in states):
            self.once(
                "The optimizer has already taken steps, but the policy starts again from step 0. "
                "To resume, pass start_step= or call run.load_state_dict()."
            )
