binary = None
