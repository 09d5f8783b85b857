"""Says which run a trial is at, and how long the rest will take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from gradsift.errors import say

_EVERY_S = 30.0
# The first steps are slow, so a pace is trusted once it has been watched for this long.
_WATCHED_S = 3.0


class Pace:
    """Works out how long a run takes, from the moments at which its steps were seen done."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._first: tuple[int, float] | None = None
        self._latest = 0, self._started
        self._ended: float | None = None

    def see(self, done: int) -> None:
        if done > self._latest[0]:
            self._latest = done, time.monotonic()
            self._first = self._first or self._latest

    def end(self) -> None:
        self._ended = time.monotonic()

    def seconds_for(self, steps: int) -> float | None:
        """With its start-up, and its last evaluation once that is known. None if it is too soon."""
        done, seen = self._latest
        first, first_seen = self._first or self._latest
        if done == first or (self._ended is None and seen - first_seen < _WATCHED_S):
            return self._ended and self._ended - self._started
        so_far = (self._ended or seen) - self._started
        return so_far + (steps - done) * (seen - first_seen) / (done - first)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started


class Progress:
    """Counts the `runs` of a trial, and times them."""

    def __init__(self, runs: int) -> None:
        self.runs = runs
        self._count = 0
        # The last run to finish. A run that is under way has not shown its last evaluation.
        self._known: Pace | None = None
        self._estimated = False
        self._last_said = 0.0

    def keep(self, what: str, run_id: int) -> None:
        self._count += 1
        self._say(
            f"trial run {self._count} of {self.runs}: {what}, kept from before as run {run_id}"
        )

    def drop(self, runs: int, why: str) -> None:
        self.runs -= runs
        self._say(f"{why}, so it needs no control runs of its own.")

    @contextlib.contextmanager
    def run(self, what: str, steps: int) -> Iterator[Callable[[int], None]]:
        """Gives the function to tell how many of the run's steps are done."""
        self._count += 1
        pace = Pace()
        self._say(f"trial run {self._count} of {self.runs}: {what}{self._left(pace, steps)}")

        def on_step(done: int) -> None:
            pace.see(done)
            self._estimate(pace, steps)
            if time.monotonic() - self._last_said >= _EVERY_S:
                at = f"step {done} of {steps}" if done else "starting"
                self._say(f"    {at}{self._left(pace, steps)}")

        yield on_step
        pace.end()
        self._estimate(pace, steps)
        self._known = pace

    def _seconds_left(self, pace: Pace, steps: int) -> float | None:
        """No later run is longer than this one, unless it is one policy's control of several."""
        each = (self._known or pace).seconds_for(steps)
        if each is None:
            return None
        return max(0.0, each - pace.elapsed) + each * (self.runs - self._count)

    def _estimate(self, pace: Pace, steps: int) -> None:
        if not self._estimated and (left := self._seconds_left(pace, steps)) is not None:
            self._estimated = True
            self._say(
                f"the trial will take about {in_words(left)} more, less what the policy saves."
            )

    def _left(self, pace: Pace, steps: int) -> str:
        left = self._seconds_left(pace, steps)
        return "" if left is None else f" (about {in_words(left)} left)"

    def _say(self, text: str) -> None:
        self._last_said = time.monotonic()
        say(text)


@contextlib.contextmanager
def profiling(steps: int, total_steps: int, runs: int) -> Iterator[Callable[[int], None]]:
    """For the profile of `steps` that comes before a trial's `runs`."""
    say(f"profiling the first {steps} of {total_steps} steps, to recommend a policy.")
    pace, estimated, last_said = Pace(), False, time.monotonic()

    def on_step(done: int) -> None:
        nonlocal estimated, last_said
        pace.see(done)
        if not estimated and (each := pace.seconds_for(total_steps)) is not None:
            estimated = True
            say(f"trying a policy will then take {runs} runs, or about {in_words(runs * each)}.")
        if time.monotonic() - last_said >= _EVERY_S:
            last_said = time.monotonic()
            say(f"    step {min(done, steps)} of {steps}" if done else "    starting")

    yield on_step


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
