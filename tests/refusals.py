"""What the tuned families leave to the reference. Such a refusal skips a test, and any other fails it."""

PRODUCTS = ("grouped_gemm", "matmul", "moe", "project")
ELEMENTWISE = ("binary", "eltwise", "reorder")

CPP = {
    "exact integers are computed in s32, which does not hold": ("binary",),
    "f64 is copied, but not computed on": ELEMENTWISE,
    "src is f64": ("grouped_gemm",),
    "have an odd length, and so share bytes": PRODUCTS,
    "starts or ends in the middle of a byte": ("reorder",),
    "it takes rows of 1 to": ("rms_norm",),
}
TRITON = {
    "f64 is only copied": ELEMENTWISE,
    "4-bit rows start or are cut within a byte": PRODUCTS,
    "they are on src, or of 4 bits": PRODUCTS,
    "the halves of a 4-bit dst's bytes are not neighbours": ("reorder",),
    "rows of 1 to": ("rms_norm",),
    "Triton's interpreter gets bf16 wrong": (*PRODUCTS, *ELEMENTWISE, "attend", "rms_norm", "rotate", "route"),
}


def is_expected(family, message):
    known = {"ref": {}, "triton": TRITON}.get(family, CPP)
    return any(
        reason in message and message.startswith(f"no implementation takes {operator} ")
        for reason, operators in known.items()
        for operator in operators
    )
