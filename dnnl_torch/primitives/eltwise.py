eltwise = None
