quantize = None
