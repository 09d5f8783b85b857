"""The policy: its file, its rules, and the actions that they plan for each step. It is pure."""

from gradsift.policy.actions import (
    Action,
    DropBranches,
    SkipParameters,
    SkipRows,
    StepPlan,
    Truncate,
)
from gradsift.policy.guards import Guards
from gradsift.policy.history import History
from gradsift.policy.rules.base import Rule
from gradsift.policy.schedule import Schedule
from gradsift.policy.schema import Policy

__all__ = [
    "Action",
    "DropBranches",
    "Guards",
    "History",
    "Policy",
    "Rule",
    "Schedule",
    "SkipParameters",
    "SkipRows",
    "StepPlan",
    "Truncate",
]
