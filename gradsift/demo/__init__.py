"""Real workloads, and the sequence that `gradsift demo` runs on them."""
