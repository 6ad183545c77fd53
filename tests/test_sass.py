"""tools/sass.py finds the race that it is for."""

import pytest

from tools.sass import races


def loop(loaded, groups_left_running):
    lines = [
        f"LDS.128 R{loaded}, [R5+UR26]",
        "IGMMA.64x64x32.S8.S8 R24, R68, gdesc[UR4], R24, gsb0",
        "IGMMA.64x64x32.S8.S8 R24, R62, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {groups_left_running:#x}",
        "@!P0 BRA 0x0",
        "EXIT",
    ]
    return "\n".join(f"  /*{16 * index:04x}*/    {line} ;  /* 0x0 */" for index, line in enumerate(lines))


def test_a_load_into_a_running_products_registers_is_found_around_a_loop():
    assert races(loop(60, 1)) == ["0x0: LDS.128 R60, [R5+UR26]"]


@pytest.mark.parametrize(("loaded", "groups_left_running"), [(60, 0), (68, 1), (56, 2)])
def test_other_registers_and_those_of_finished_products_are_free(loaded, groups_left_running):
    assert races(loop(loaded, groups_left_running)) == []
