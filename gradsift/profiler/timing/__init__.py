"""The forward time of each module, and the backward time of each autograd node."""
