"""Programs that `torch.export` saved with the first release still run. They name our operators, private ones too."""

from pathlib import Path

import pytest
import torch

import dnnl_torch  # noqa: F401

SAVED = Path(__file__).parent / "data" / "exported_v1"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved them, and earlier ones read another format")
@pytest.mark.parametrize("name", ["layers", "packing"])
def test_a_saved_program_gives_what_it_gave(name):
    values = torch.load(SAVED / "values.pt")
    results = torch.export.load(SAVED / f"{name}.pt2").module()(*values["inputs"])
    torch.testing.assert_close(results, values[name])


@pytest.mark.parametrize("text", (SAVED / "schemas.txt").read_text().splitlines(), ids=lambda text: text.split("(")[0])
def test_a_schema_only_gains_trailing_arguments_with_defaults(text):
    old = torch._C.parse_schema(text)
    new = getattr(torch.ops.dnnl_torch, old.name.removeprefix("dnnl_torch::")).default._schema
    assert [str(result.type) for result in new.returns] == [str(result.type) for result in old.returns]
    for was, now in zip(old.arguments, new.arguments, strict=False):
        assert (now.name, str(now.real_type), now.is_write) == (was.name, str(was.real_type), was.is_write)
        assert not was.has_default_value() or (now.has_default_value() and now.default_value == was.default_value)
    assert len(new.arguments) >= len(old.arguments)
    assert all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])
