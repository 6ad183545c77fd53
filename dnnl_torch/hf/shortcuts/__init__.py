"""Run a model's norms, rotary embedding and routers as one kernel each, where their code is known."""

from .classes import Finding, inspect, install, own_class, uninstall

__all__ = ["Finding", "inspect", "install", "own_class", "uninstall"]
