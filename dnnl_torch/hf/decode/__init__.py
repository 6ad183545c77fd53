"""Run a model's one-token calls as a fused step, or as a CUDA graph, or both.

decoder     chooses the way for each call, and is what a model is given
calls       reads a call's arguments
stock       tells whether a model is as transformers made it; `snapshot` tells cheaply whether it has changed since
slots       buffers at fixed addresses, of which the caller's ordinary cache holds views
recurrent   the same for the states of a hybrid model, by copying
fused       the fused step, for the rows of `families`; `own` is the model's own step, on a slot
graphs      capture; `segments` cuts it where experts run on the host, and `tape` stands in for it on a CPU
"""

from .decoder import describe, install, is_installed, uninstall

__all__ = ["describe", "install", "is_installed", "uninstall"]
