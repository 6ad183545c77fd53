"""Experts that stay in the host's memory while the rest of their model is on a GPU.

link        all that is particular to CUDA: pinned memory, and copies on a stream of their own
placement   which modules stay, and how `Module.to` leaves them
memory      whether the host has room for them
crossing    a call that takes the tokens to the weights
streaming   a call that takes the weights to the tokens, and the rule for when that pays
"""
