"""`python -m benchmarks`: dnnl_torch beside its peers, checked first and timed in the same run."""
