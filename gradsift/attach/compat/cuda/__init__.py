"""Private APIs and undocumented behaviour of the libraries that torch uses on CUDA."""
