"""The user's model and optimizers: their names, parameters and attention layers."""
