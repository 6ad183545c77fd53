"""Implementations: each says why it declines a descriptor, or turns it into a plan."""
