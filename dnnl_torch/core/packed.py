Packed = None
