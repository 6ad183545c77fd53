Compensation = None
