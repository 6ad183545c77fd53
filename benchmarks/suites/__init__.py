"""Every module here whose name does not start with an underscore is a suite.

A suite has a one-line docstring, `DEVICES` (the device types that it measures), and `cases(device, tiny)`, which yields
`Case`s and allocates nothing. With `tiny`, a suite uses shapes that run in an instant on any device, the CPU included.
It may also list `GOALS`, which the summary judges.
"""
