"""Gradients that are composed of our own operators, so that they can be differentiated again."""
