"""Plans for the Triton kernels. Triton is imported when the first one is made."""
