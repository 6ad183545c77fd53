"""Mends Triton's interpreter where it disagrees with a GPU, so that kernels need no workarounds."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# numpy lacks these, so the interpreter holds their bits in unsigned integers.
NARROW_FLOATS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
BITS = {1: torch.uint8, 2: torch.uint16}


def values(handle):
    if dtype := NARROW_FLOATS.get(handle.dtype.scalar.name):
        return torch.from_numpy(handle.data.copy()).view(dtype).float().numpy()
    return handle.data


def _patch_once_a_launch():
    """The interpreter swaps in its own language at every call of a device function, which takes most of its time."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        key = function.__globals__.get("tl") is tl
        if key not in scopes:
            scopes[key] = patch(function)
        return scopes[key]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def mend():
    _patch_once_a_launch()
    builder = interpreter.InterpreterBuilder
    cast, dot, splat, argument = builder.cast_impl, builder.create_dot, builder.create_splat, interpreter._implicit_cvt

    def rounding_cast(self, src, dst_type, rounding_mode=None):
        target = dst_type.scalar
        if dtype := NARROW_FLOATS.get(target.name):
            wide = torch.from_numpy(values(src).astype(np.float32))
            if dtype is torch.float8_e4m3fn:
                wide = wide.clamp(-448, 448)
            return interpreter.TensorHandle(wide.to(dtype).view(BITS[dtype.itemsize]).numpy(), target)
        return cast(self, widened(src), dst_type)

    def widened(handle):
        narrow = handle.dtype.scalar.name in NARROW_FLOATS
        return interpreter.TensorHandle(values(handle), tl.float32) if narrow else handle

    def fused_multiply_add(self, x, y, z):
        product = x.data.astype(np.float64) * y.data
        total = product + z.data
        if z.data.dtype != np.float64:  # Rounded to odd, so that the second rounding does no harm.
            share = total - product
            lost = (product - (total - share)) + (z.data - share)
            inexact = np.isfinite(lost) & (lost != 0) & (total.view(np.int64) % 2 == 0)
            total = np.where(inexact, np.nextafter(total, lost * np.inf), total)
        return interpreter.TensorHandle(total.astype(z.data.dtype), z.dtype.scalar)

    def typed_splat(self, ret_ty, scalar):
        if scalar.data.dtype == np.bool_:  # A comparison's result has kept the type of its operands.
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, ret_ty, scalar)

    def whole_argument(value):
        converted = argument(value)
        if type(value) is int and 2**31 <= value < 2**32:  # It has type int64, and is held in a uint32.
            converted.handle.data = converted.handle.data.astype(np.int64)
        return converted

    interpreter._implicit_cvt = whole_argument
    builder.cast_impl = builder.create_fp_to_fp = rounding_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.create_fma = fused_multiply_add
    builder.create_splat = typed_splat
