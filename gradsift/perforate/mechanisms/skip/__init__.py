"""Carries out `SkipParameters`."""

from gradsift.perforate.mechanisms.skip.mechanism import SkipParametersMechanism

__all__ = ["SkipParametersMechanism"]
