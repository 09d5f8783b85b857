"""Kernel times from `torch.profiler`, with their FLOPs and bytes."""
