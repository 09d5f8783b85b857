"""The autograd graph of a backward pass, and the residual connections in it."""
