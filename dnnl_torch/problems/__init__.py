"""For each primitive: its call, its descriptor, and the checks that lead from one to the other."""
