"""How data lies in memory: oneDNN's tags, loop nests over them, and `Packed`."""
