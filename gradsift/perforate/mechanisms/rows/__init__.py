"""Carries out `SkipRows`."""

from gradsift.perforate.mechanisms.rows.mechanism import SkipRowsMechanism

__all__ = ["SkipRowsMechanism"]
