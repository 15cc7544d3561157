"""Data as users hold it gives the result of the plain array, or an error whose advice works."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.agreement import assert_close
from support.compiling import unoptimized
from support.kernels import mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import arrays

X = np.array([[0.5, 1, 3], [-2, 0, 1], [1.5, 1, -4], [0, 0, 2]])
Y = np.array([[1.0, 0], [0, 1], [2, 1], [-1, 0]])
FORMS = {
    "big-endian": lambda x: x.astype(">f8"),
    "big-endian float32": lambda x: x.astype(">f4"),
    "frame with bools": lambda x: pd.DataFrame(x).astype({1: bool}),
    "nullable frame": lambda x: pd.DataFrame(x).convert_dtypes(),
    "sparse matrix": scipy.sparse.csr_matrix,
    "sparse array": scipy.sparse.coo_array,
    "rows": list,
    "tuple of rows": tuple,
    "rows of JAX": lambda x: list(jnp.asarray(x)),
    "lists": np.ndarray.tolist,
    "objects": lambda x: x.astype(object),
}
NETWORK = mlp()
PARAMS = [(np.ones((3, 8)), None), (), (np.arange(8.0)[:, None], None)]
EMPIRICAL = nb.empirical_ntk_fn(NETWORK.apply_fn)
CALLS = {
    "kernel_fn": lambda x, y: NETWORK.kernel_fn(x, x, "ntk"),
    "apply_fn": lambda x, y: NETWORK.apply_fn(PARAMS, x),
    "batch": lambda x, y: nb.batch(NETWORK.kernel_fn, 2, 1)(x, None, "ntk"),
    "matvec": lambda x, y: nb.batch(NETWORK.kernel_fn, 2, 1).matvec(x, None, y, "ntk"),
    "sweep": lambda x, y: nb.sweep(mlp, {"W_std": [1.0]}, x, device_count=1),
    "empirical": lambda x, y: EMPIRICAL(x, None, PARAMS),
    "linearize": lambda x, y: nb.linearize(NETWORK.apply_fn, PARAMS)(PARAMS, x),
    "fit": lambda x, y: nb.predict.fit(NETWORK.kernel_fn, x, y).mean(x),
    "score": lambda x, y: nb.predict.leave_one_out_error(mlp_ntk(X), y),
}


@pytest.mark.parametrize("call", CALLS)
@unoptimized()
def test_every_form_in_every_function(call):
    expected = CALLS[call](X, Y)
    for form in FORMS.values():
        assert_close(CALLS[call](form(X), form(Y)), expected, scale=np.abs(expected).max())


@unoptimized()
def test_a_big_endian_file(tmp_path):
    X.astype(">f4").tofile(tmp_path / "x")
    x = np.memmap(tmp_path / "x", ">f4", "r", shape=X.shape)
    for call in ("kernel_fn", "apply_fn", "batch", "empirical"):
        assert_close(CALLS[call](x, Y), CALLS[call](X, Y))


def test_a_list_is_rows_unless_the_network_takes_several_inputs():
    images, dense = np.ones((2, 5, 3)), stax.Dense(1)
    block = stax.FanOut(2), stax.parallel(dense, stax.serial(dense)), stax.FanInSum()
    for layers, shape in (
        ([stax.Identity(), dense], (2, 2, 5, 5)),
        ([stax.repeat(stax.serial(*block), 2)], (2, 2, 5, 5)),
        (block[1:], (5, 5)),
    ):
        kernel_fn = stax.serial(*layers).kernel_fn
        assert jax.eval_shape(lambda x, f=kernel_fn: f(x, get="ntk"), list(images)).shape == shape


@pytest.mark.parametrize("y", [["b", "a", "b"], np.array([b"2", b"1", b"2"]), pd.Series([*"212"])])
def test_text_is_refused_and_both_remedies_work(y):
    with pytest.raises(TypeError, match=r"`y`.*holds text") as caught:
        arrays.as_data(y, "y")
    for advice in str(caught.value).split("`")[3::2]:
        mended = eval(advice, {"np": np, "pandas": pd, "y": y})
        assert np.array_equal(arrays.as_data(mended, "y"), [[0, 1], [1, 0], [0, 1]])


def test_missing_values_ragged_rows_and_masked_arrays():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False]})
    with pytest.raises(TypeError, match=r"`x.fillna\(0\)`"):
        arrays.as_examples(frame, "x")
    assert np.array_equal(arrays.as_examples(frame.fillna(0), "x"), [[1, 1], [0, 0]])
    for rows in ([[1, 2], [3]], [np.ones(2), np.ones(1)]):
        with pytest.raises(ValueError, match="`x` is not a rectangular"):
            arrays.as_examples(rows, "x", one_input=True)
    masked = np.ma.masked_less(X, 0)
    with pytest.raises(TypeError, match="filled"):
        arrays.as_examples(masked, "x")
    assert np.array_equal(arrays.as_examples(masked.filled(0), "x"), np.maximum(X, 0))
