"""Statistics of the gradients and weights, read around each optimizer step."""
