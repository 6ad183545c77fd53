"""A seeded differential fuzzer: random calls of every operator, against the reference on the CPU."""
