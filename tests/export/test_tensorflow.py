"""SavedModels, in real TensorFlow. `.ci/tensorflow` runs these."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, pooled_cnn

import ntkbatch as nb

pytestmark = pytest.mark.filterwarnings("default")  # TensorFlow's own are not ours to mend.
X, Y = examples(11, 3), examples(6, 3, seed=1)

SERVER = """
import sys
sys.modules["ntkbatch"] = sys.modules["jax"] = None
import numpy as np, tensorflow as tf
serve = tf.saved_model.load("model").signatures["serving_default"]
np.savez("found.npz", **serve(x2=np.load("x2.npy"), x1=np.load("x1.npy")))
"""


def saved(path, function, *sets, **keywords):
    nb.export(function, path, *sets, format="tensorflow", **keywords)
    return tf.saved_model.load(path)


def test_a_process_without_jax_serves_it_by_name(tmp_path):
    batched = nb.batch(mlp().kernel_fn, 4)
    nb.export(batched, tmp_path / "model", X[:2], Y[:2], get=("nngp", "ntk"), format="tensorflow")
    np.save(tmp_path / "x1.npy", X)
    np.save(tmp_path / "x2.npy", Y)
    env = os.environ | {"XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, env=env, check=True)
    with np.load(tmp_path / "found.npz") as found:
        assert set(found) == {"nngp", "ntk"}
        assert_close(found["ntk"], mlp_ntk(X, Y))


def test_the_model_is_callable_at_any_size(tmp_path):
    kernel_fn, images = pooled_cnn(depth=1).kernel_fn, examples(5, 4, 4, 1)
    model = saved(tmp_path / "model", nb.batch(kernel_fn, 2), images, images, get="ntk")
    expected = np.asarray(kernel_fn(images, None, "ntk", backend="reference"))
    assert_close(model(images[:1], images).numpy(), expected[:1])
    assert_close(model(x2=images[:3], x1=images).numpy(), expected[:, :3])


def test_a_posterior_mean(tmp_path):
    posterior = nb.predict.fit(mlp().kernel_fn, X, X[:, :1], diag_reg=0.1)
    model = saved(tmp_path / "model", posterior.mean, Y)
    assert_close(model(x=Y[:2]).numpy(), np.asarray(posterior.mean(Y[:2])))


def test_the_arrays_of_a_tree_are_named_by_their_keys(tmp_path):
    model = saved(tmp_path / "model", lambda a: a["u"] + a["v"], {"u": X, "v": X})
    (found,) = model.signatures["serving_default"](a_u=Y, a_v=2 * Y).values()
    assert_close(found.numpy(), 3 * Y)


def test_constraints_on_sizes_are_refused(tmp_path):
    shape = jax.export.symbolic_shape("n, 3", constraints=["n >= 2"])
    with pytest.raises(ValueError, match="cannot hold constraints"):
        saved(tmp_path / "model", lambda x: x[:2], jax.ShapeDtypeStruct(shape, np.float32))
    assert not os.listdir(tmp_path)


def test_only_a_saved_model_is_replaced(tmp_path):
    saved(tmp_path / "model", lambda x: x, X)
    assert_close(saved(tmp_path / "model", lambda x: 2 * x, X)(Y).numpy(), 2 * Y)
    assert os.listdir(tmp_path) == ["model"]
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        saved(tmp_path, lambda x: x, X)
