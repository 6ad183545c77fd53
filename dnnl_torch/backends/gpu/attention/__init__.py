"""Plans for the rotary embedding and for attention over a cache."""
