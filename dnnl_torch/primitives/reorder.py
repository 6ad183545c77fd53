reorder = None
