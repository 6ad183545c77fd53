moe = None
