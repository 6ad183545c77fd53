"""Plain PyTorch: the specification, and the last resort on every device."""
