Activation = None
