"""A user's model and optimizer: layers, branches, step hooks and reading gradients."""
