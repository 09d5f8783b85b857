"""Times and values from the device that the model is on, read without waiting for it."""
