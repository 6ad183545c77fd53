override = None
