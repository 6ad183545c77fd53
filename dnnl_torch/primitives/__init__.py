"""Public functions, with their operators, fake kernels and gradients."""
