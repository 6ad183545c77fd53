"""All there is to know about a `Packed` but its tensors. As text, it is what operators take and what files store."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import S8, U8, DataType, data_type
from ..formats.schemes import GGUF, codes_of, scheme_name
from ..formats.stored import SECOND_LEVEL
from . import tags
from .blocks import Blocks
from .compensation import Compensation, Table, plan_tables, transposed
from .scales import check_block
from .tags import Tag

VERSION = 1


@dataclass(frozen=True)
class Form:
    """Made by `checked` or `parse`. `str` is the way back from `parse`."""

    shape: tuple[int, ...]
    type: DataType
    tag: Tag
    block: tuple[int, int] | None = None  # Of the scales, zero points and float offsets.
    compensation: Compensation | None = None
    scheme: str | None = None
    second_block: tuple[int, int] | None = None  # Of the tables that scale those.

    @staticmethod
    def checked(
        shape: Sequence[int],
        type: DataType | torch.dtype | str,
        tag: str | None,
        block: Sequence[int] | None = None,
        compensation: Compensation | None = None,
        scheme: str | None = None,
        second_block: Sequence[int] | None = None,
    ) -> Form:
        if not isinstance(shape, (tuple, list)) or not all(isinstance(n, Integral) and int(n) >= 0 for n in shape):
            raise InvalidArguments(f"shape is {shape!r}; expected a sequence of sizes")
        shape = tuple(map(int, shape))
        if math.prod(size or 1 for size in shape) >= 1 << 56:
            raise InvalidArguments(f"shape is {list(shape)}; the limit is 2**56 elements")
        form = Form(
            shape,
            data_type(type, "data_type"),
            tags.parse(tag, len(shape)),
            check_block(block, len(shape)),
            None if compensation == Compensation() else compensation,
            scheme if scheme in (None, GGUF) else scheme_name(scheme),
            check_block(second_block, len(shape), "second_block", 1 << 30),
        )
        form.tag.check_padding(shape)
        if form.compensation is not None:
            form._check_compensation(form.compensation)
        if form.scheme and form.type not in codes_of(form.scheme):
            raise InvalidArguments(f"scheme is {scheme!r}, which does not store {form.type}")
        return form

    def _check_compensation(self, compensation: Compensation) -> None:
        if not isinstance(compensation, Compensation):
            raise InvalidArguments(f"compensation is {compensation!r}; expected a dnnl_torch.Compensation")
        if self.type is not S8:
            raise InvalidArguments(f"compensation is given for {self.type} data; only s8 has it")
        if (compensation.s8s8 | compensation.zero_point) >> len(self.shape):
            raise InvalidArguments(
                f"compensation is {compensation}; the masks have bits for {len(self.shape)} dimensions"
            )

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Form:
        try:
            fields = {**json.loads(text)}
            if (version := fields.pop("version")) != VERSION:
                raise InvalidArguments(
                    f"a Packed is stored in version {version!r} of its format, and this dnnl_torch reads "
                    f"version {VERSION}; install a newer one"
                )
            if "compensation" in fields:
                fields["compensation"] = Compensation(**fields["compensation"])
            return Form.checked(**fields)
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
            raise InvalidArguments(f"a Packed's description is damaged: {text!r:.200}") from error

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        fields = {"version": VERSION, "shape": self.shape, "type": self.type.name, "tag": str(self.tag)}
        compensation = self.compensation and dataclasses.asdict(self.compensation)
        optional = {"block": self.block, "compensation": compensation, "scheme": self.scheme}
        optional["second_block"] = self.second_block
        return json.dumps(fields | {name: value for name, value in optional.items() if value})

    @functools.cached_property
    def mT(self) -> Form:
        *others, rows, columns = self.shape
        block, second_block = (each and (each[1], each[0]) for each in (self.block, self.second_block))
        compensation = self.compensation and transposed(self.compensation, len(self.shape))
        return Form((*others, columns, rows), self.type, self.tag.mT, block, compensation, self.scheme, second_block)

    def block_of(self, table: str) -> tuple[int, int] | None:
        return self.second_block if table in SECOND_LEVEL else self.block

    @property
    def is_plain(self) -> bool:
        """Whether an ordinary tensor could hold it."""
        return not (self.tag.blocks or self.type.dtype is None or self.compensation)

    @property
    def blocks(self) -> Blocks:
        return self._layout[1]

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._tail[0]

    @property
    def nbytes(self) -> int:
        return self._tail[1]

    @functools.cached_property
    def data_bytes(self) -> int:
        return (math.prod(self.tag.padded(self.shape)) * self.type.bits + 7) // 8

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        """Those that a `Packed` shows to PyTorch: the true ones, unless it is blocked."""
        return Spec.dense(self.shape, self.type, torch.device("meta"), self.tag.order).strides

    def buffer(self, device: torch.device) -> Spec:
        return Spec((self.nbytes,), (1,), U8, device)

    def empty(self, device: torch.device) -> Tensor:
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        if self.tables and self.data_bytes < self.tables[0].offset:
            buffer[self.data_bytes : self.tables[0].offset].zero_()  # No kernel writes this gap.
        return buffer

    def locate(self, buffer: Spec, argument: str) -> Spec:
        """The logical tensor in `buffer`, which is checked. Its offsets need `blocks` too."""
        if buffer.type is not U8 or buffer.ndim != 1 or (buffer.shape[0] > 1 and buffer.strides[0] != 1):
            raise InvalidArguments(
                f"{argument} is {buffer.type} of shape {list(buffer.shape)} and strides {list(buffer.strides)}; "
                "expected a flat, contiguous uint8 tensor"
            )
        if buffer.shape[0] != self.nbytes:
            raise InvalidArguments(
                f"{argument} has {buffer.shape[0]} bytes; expected {self.nbytes}, for shape {list(self.shape)} "
                f"of {self.type} in tag {str(self.tag)!r}" + (" with compensation" if self.tables else "")
            )
        return self._layout[0]._replace(device=buffer.device, alignment=buffer.alignment)

    def typed(self, buffer: Tensor) -> Tensor:
        """`buffer` in the type's storage dtype, as plans take it."""
        storage = self.type.storage
        return buffer.view(storage) if self.nbytes else buffer.new_empty(0, dtype=storage)

    @functools.cached_property
    def _layout(self) -> tuple[Spec, Blocks]:
        return self.tag.lay_out(self.shape, self.type, torch.device("meta"))

    @functools.cached_property
    def _tail(self) -> tuple[tuple[Table, ...], int]:
        return plan_tables(self.compensation or Compensation(), *self._layout, self.data_bytes)
