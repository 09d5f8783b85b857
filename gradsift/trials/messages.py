"""What a trial and the process of one of its runs tell each other, as lines of JSON."""

from __future__ import annotations

from pydantic import BaseModel


class Request(BaseModel):
    """One run of a script."""

    script: str
    arguments: list[str]
    db: str | None
    name: str
    total_steps: int
    models: list[str]
    #: As JSON. With none, the run is a profile of the first `profiled_steps`.
    policy: str | None = None
    profiled_steps: int = 1
    #: The policy of a later run, as JSON, which is refused now if it does not fit the model.
    later_policy: str | None = None
    #: A metric's name, and the regular expression that finds it.
    pattern: tuple[str, str] | None = None
    #: The seed to set, for a script that is not given one.
    seed: int | None = None


class Report(BaseModel):
    """How far that run has got. Each report replaces the one before."""

    #: The ids of the stored runs. A script has one for each model or optimizer that it trains.
    runs: list[int] = []
    steps: int = 0
    #: Whether the profile has seen its steps, and is stored.
    profiled: bool = False
    #: Why the trial cannot go on, if gradsift has found that out.
    refusal: str | None = None
    #: The seed with which the script has replaced that of the request.
    own_seed: int | None = None
    #: The fingerprints of the script, and of the user's modules that it has imported.
    sources: dict[str, str] = {}
