import pytest

import placer
from placer.cli.options import parse_shapes


@pytest.mark.parametrize("sizes", ["8x128", "8 × 128", "8*128", "(8, 128)", "[8,128]"])
def test_a_shape_is_read_as_people_type_it(sizes):
    assert parse_shapes([f"ids = {sizes}"]) == {"ids": (8, 128)}


@pytest.mark.parametrize("sizes", ["1,024", "2,500x768"])
def test_a_thousands_separator_is_not_read_as_two_sizes(sizes):
    with pytest.raises(placer.InputError, match="no thousands separator"):
        parse_shapes([f"ids={sizes}"])
