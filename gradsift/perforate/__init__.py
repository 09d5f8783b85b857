"""Applies a policy: the mechanisms that really skip backward work."""

from gradsift.perforate.run import apply

__all__ = ["apply"]
