"""The base class of every mapping in a policy file."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, model_validator

from gradsift.policy.file.problems import Problem, Problems, shown, suggestion


def unknown_key(key: str, known: list[str]) -> Problem:
    return Problem(f"unknown key {shown(key)} ({suggestion(key, known)})", at=(key,))


class Section(BaseModel):
    """One mapping of a policy file. It cannot be changed, and it refuses a misspelt key."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict):
            known = list(cls.model_fields)
            if unknown := [str(key) for key in data if key not in known]:
                raise Problems(unknown_key(key, known) for key in unknown)
        return data
