"""The two ways in which a call is refused, and oneDNN's words for why an implementation declines."""


class InvalidArguments(ValueError):
    """The call is malformed: no implementation could run it."""

    __module__ = "dnnl_torch"


class Unimplemented(NotImplementedError):
    """The call is well formed, and every implementation on offer declines it."""

    __module__ = "dnnl_torch"


class Reason:
    """An objection starts with one of these, and goes on with the particulars."""

    ENGINE = "bad engine kind"
    ISA = "unsupported isa"
    DATATYPE = "unsupported datatype combination"
    TAG = "unsupported format tag"
    STRIDES = "unsupported memory stride"
    SHAPE = "unsupported shape"
    SCALES = "unsupported scales configuration"
    ZERO_POINTS = "unsupported zero-point configuration"
    POST_OPS = "unsupported post-ops"
    ATTRIBUTE = "unsupported attribute"
    HEURISTIC = "heuristic fail"
    SKIPPED = "skipping or dispatching to another implementation"
