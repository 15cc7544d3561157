"""The check that the other tests rest on."""

import numpy as np
import pytest
from support.agreement import assert_close

SIZES = np.array([1e-6, 1.0, 1e6])
KERNEL = np.outer(SIZES, SIZES) * np.array([[1, 0, 0.5], [0, 1, 0.5], [0.5, 0.5, 1]])


@pytest.mark.parametrize("entry", list(np.ndindex(3, 3)))
def test_each_entry_of_a_kernel_is_held_to_the_size_of_its_examples(entry):
    error = np.zeros((3, 3))
    error[entry] = SIZES[entry[0]] * SIZES[entry[1]]
    assert_close(KERNEL + 1e-6 * error, KERNEL, 1e-5)
    with pytest.raises(AssertionError, match="Entry"):
        assert_close(KERNEL + 1e-4 * error, KERNEL, 1e-5)


@pytest.mark.parametrize("found", [SIZES * [2, 1, 1], SIZES * [np.nan, 1, 1], SIZES[:2]])
def test_a_small_wrong_entry_a_nan_and_a_shape_are_caught(found):
    with pytest.raises(AssertionError):
        assert_close({"ntk": found}, {"ntk": SIZES}, 1e-5)
