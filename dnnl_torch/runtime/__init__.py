"""The way from a call to its plan, and PyTorch's registration of it. Nothing here knows a particular operator."""
