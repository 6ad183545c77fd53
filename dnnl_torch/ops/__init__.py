"""The public functions, each with the operator behind it."""
