"""The hash behind dropout: its rate, and its independence along each index."""

import jax
import numpy as np
import pytest
import truth

from attnlab.kernels.dropout import Dropout

AXES = ("seed", "batch", "head", "query", "key")
PLACES = np.ogrid[:8, :8, :8, :64, :64]  # consecutive seeds and small indices are the hardest case for a hash
SIGMAS = 4.5


@jax.jit(static_argnums=(0, 1))
def _keep(rate, salt, seed, *indices):
    return Dropout(seed.astype(np.uint32), rate, salt).keep(*indices)


def draws(rate, salt=0):
    """Each decision, standardised to a mean of 0 and a variance of 1 if the rate is right."""
    return (np.asarray(_keep(rate, salt, *PLACES)) - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def assert_mean_is_zero(x):
    assert abs(x.mean()) < SIGMAS / x.size**0.5


def test_it_is_the_stated_hash():
    seed, *indices = PLACES
    np.testing.assert_array_equal(draws(0.5) > 0, truth.kept_by_dropout(seed.astype(np.uint64), 0.5, *indices))


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_the_rate_holds_overall_and_each_rows_count_is_binomial(rate):
    x = draws(rate)
    assert_mean_is_zero(x)
    for axis in range(x.ndim):
        assert x.sum(axis=axis).var() / x.shape[axis] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("axis", range(len(AXES)), ids=AXES)
def test_neighbours_along_each_axis_are_uncorrelated(axis):
    x = np.moveaxis(draws(0.5), axis, 0)
    for lag in (1, 2, 4):
        assert_mean_is_zero(x[lag:] * x[:-lag])


def test_salts_diagonals_transposes_and_the_corners_of_a_square_are_uncorrelated():
    x = draws(0.5)
    assert_mean_is_zero(x * draws(0.5, salt=1))
    assert_mean_is_zero(x[..., 1:, 1:] * x[..., :-1, :-1])
    assert_mean_is_zero(x[..., 1:, :-1] * x[..., :-1, 1:])
    assert_mean_is_zero(x[..., :32, 32:] * x.mT[..., :32, 32:])
    assert_mean_is_zero(x[..., 1:, 1:] * x[..., :-1, :-1] * x[..., 1:, :-1] * x[..., :-1, 1:])
