"""Chooses the policy to recommend for a profile."""
