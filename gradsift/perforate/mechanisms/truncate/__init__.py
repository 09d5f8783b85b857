"""Carries out `Truncate`: Highway-BP in recurrent layers, and through residual connections."""

from gradsift.perforate.mechanisms.truncate.mechanism import TruncateMechanism

__all__ = ["TruncateMechanism"]
