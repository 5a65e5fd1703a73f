import re

import numpy as np
import pytest
import torch

from slotrae.errors import SettingsError
from slotrae.segmentation.prompts import Prompt


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_coordinates_become_whole_pixels(convert):
    prompt = Prompt(convert([(1.9, 2.2), (1.0, 2.0)]), convert([(5, 6)]), convert([0.5, 1.5, 7.2, 8.0]))
    assert (prompt.points, prompt.negative_points, prompt.box) == (((1, 2),), ((5, 6),), (0, 1, 8, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "selects nothing"),
        ({"negative_points": [(1, 1)]}, "selects nothing"),
        ({"mask": np.zeros((6, 8), bool)}, "selects nothing"),
        ({"points": (1, 2)}, "points=(1, 2) is invalid"),
        ({"points": [(1, float("nan"))]}, "points=[(1, nan)] is invalid"),
        ({"points": [(1, 2)], "negative_points": [(1.5, 2)]}, "(1, 2) is in both"),
        ({"box": (4, 0, 2, 3)}, "box=(4, 0, 2, 3) is invalid"),
        ({"box": "1234"}, "box='1234' is invalid"),
        ({"mask": np.ones((6, 8), np.uint8)}, "dtype uint8"),
        ({"points": [(8, 0)]}, "points has (8, 0), which is outside the 8x6 image"),
        ({"points": [(0, 0)], "negative_points": [(0, -0.5)]}, "negative_points has (0, -1)"),
        ({"box": (8, 0, 9, 3)}, "box=(8, 0, 9, 3) is outside"),
        ({"mask": np.ones((8, 6), bool)}, "mask has shape (8, 6)"),
    ],
)
def test_invalid_prompt_names_the_parameter(arguments, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        Prompt(**arguments).check_bounds((8, 6))
