"""The policy: its file, its layer names, and what it skips at each step. Pure, with no torch."""

from gradsift.policy.schedule import Schedule, Skipped
from gradsift.policy.schema import BranchDrop, Freeze, Policy

__all__ = ["BranchDrop", "Freeze", "Policy", "Schedule", "Skipped"]
