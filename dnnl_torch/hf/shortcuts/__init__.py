"""Run a model's norms, rotary embedding, attention and routers as one kernel each, where their code is known."""

from .classes import Finding, can_install, inspect, install, own_class, uninstall

__all__ = ["Finding", "can_install", "inspect", "install", "own_class", "uninstall"]
