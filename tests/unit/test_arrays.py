import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit

from conceptserve.core.arrays import argsort_descending, project, sigmoid

KEYS = st.floats(width=32, allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0, -1.0])


@given(arrays(np.float32, st.tuples(st.integers(0, 3), st.integers(0, 40)), elements=KEYS))
def test_argsort_descending_matches_stable_numpy_argsort(keys):
    np.testing.assert_array_equal(argsort_descending(keys), np.argsort(-keys, stable=True))


@given(st.integers(0, 10), st.integers(0, 100), st.sampled_from("CF"))
def test_project_matches_matmul(row_count, column_count, order):
    rng = np.random.default_rng(0)
    rows, matrix = rng.normal(size=(row_count, 1, 7)), rng.normal(size=(7, column_count))
    actual = project(rows, np.asarray(matrix, order=order))
    np.testing.assert_allclose(actual, rows @ matrix, atol=1e-12, strict=True)


@given(arrays(np.float32, 20, elements=KEYS))
def test_sigmoid_matches_scipy(values):
    np.testing.assert_allclose(sigmoid(values), expit(values), rtol=1e-5, atol=1e-37, strict=True)
