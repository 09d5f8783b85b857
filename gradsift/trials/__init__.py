"""The A/B test of baseline, policy and control, for a function or for an unedited script."""
