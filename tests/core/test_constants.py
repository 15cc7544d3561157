"""Every place where a function can keep a constant is seen, and nothing that merely varies."""

import dataclasses
import functools
import gc
import logging
import os
import sys
import threading
import types
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import constants


def scaled(x, gamma):
    return gamma * x


def defined(source, **variables):
    exec(source, variables)
    return variables["f"]


def closing_over(value):
    return lambda x: (x, value)


class Scaled:
    gamma = 1.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, x):
        return self.gamma * x


@dataclasses.dataclass(slots=True)
class Slotted:
    gamma: float


class Named(NamedTuple):
    gamma: float


def in_module(gamma):
    module = types.ModuleType("settings")
    module.gamma = gamma
    return defined("f = lambda x: settings.gamma * x", settings=module)


def library_kernel(gamma):
    return pytest.importorskip("sklearn.gaussian_process.kernels").RBF(gamma) + 1.0


def linen_model(gamma):
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        scale: float

        @linen.compact
        def __call__(self, x):
            return self.scale * linen.Dense(2)(x)

    return nb.empirical_ntk_fn(Model(gamma))


def with_slope(gamma):
    function = jax.custom_jvp(lambda x: x)
    function.defjvps(lambda tangent, *_: gamma * tangent)
    return function


PLACES = {
    "rule for a derivative": with_slope,
    "closure": closing_over,
    "default": lambda g: lambda x, gamma=g: gamma * x,
    "keyword default": lambda g: lambda x, *, gamma=g: gamma * x,
    "literal": lambda g: defined(f"f = lambda x: {g} * x"),
    "operator": lambda g: defined(f"f = lambda x: x {'+' if g == 1 else '-'} x"),
    "global": lambda g: defined("f = lambda x: gamma * x", gamma=g),
    "global of a helper": lambda g: defined("h = lambda: [G for _ in 'a']\nf = lambda: h()", G=g),
    "module": in_module,
    "partial": lambda g: functools.partial(scaled, gamma=g),
    "partial by position": lambda g: jax.tree_util.Partial(scaled, g),
    "attribute": lambda g: Scaled(gamma=g),
    "attribute over the class's": lambda g: Scaled() if g == 1 else Scaled(gamma=g),
    "private attribute": lambda g: Scaled(_gamma=g),
    "class attribute": lambda g: type("Own", (Scaled,), {"gamma": g})(),
    "property": lambda g: defined("class C:\n p = property(lambda _: G)\nf = C()", G=g),
    "method": lambda g: Scaled(gamma=g).__call__,
    "method of an array": lambda g: np.full(3, g).dot,
    "slots": lambda g: closing_over(Slotted(g)),
    "namedtuple": lambda g: closing_over(Named(g)),
    "namespace": lambda g: closing_over(types.SimpleNamespace(gamma=g)),
    "containers": lambda g: closing_over({"a": [scaled, {g}]}),
    "NumPy array": lambda g: closing_over(np.r_[np.zeros(5000), g, np.zeros(5000)]),
    "sparse matrix": lambda g: closing_over(scipy.sparse.csr_array(g * np.eye(2))),
    "library function": lambda g: closing_over(jnp.tanh if g == 1 else jnp.sin),
    "transforms": lambda g: jax.jit(jax.vmap(jax.grad(functools.partial(scaled, gamma=g)))),
    "batch": lambda g: nb.batch(closing_over(g)),
    "cache": lambda g: functools.cache(closing_over(g)),
    "library object": library_kernel,
    "activation": lambda g: stax.serial(stax.ElementwiseNumerical(closing_over(g), 3)).kernel_fn,
    "layer": lambda g: stax.serial(stax.Dense(1), (scaled, scaled, closing_over(g))).kernel_fn,
    "finite network": lambda g: nb.empirical_ntk_fn(closing_over(g)),
    "model": linen_model,
}


@pytest.mark.parametrize("make", PLACES.values(), ids=PLACES)
def test_a_constant_is_seen_wherever_it_is_kept(make):
    def described(gamma):
        parts = constants.of(make(gamma)).items()
        arrays = {path: part.tolist() for path, part in parts if isinstance(part, np.ndarray)}
        plain = {path: part for path, part in parts if isinstance(part, str | float | tuple)}
        return arrays | plain

    first, again, other = map(described, (1.0, 1.0, 2.0))
    assert first == again
    assert any(first[path] != other[path] for path in first.keys() & other.keys())


def test_a_snapshot_changes_when_a_constant_does():
    function = Scaled(weights=np.ones(3), bias=jnp.ones(3), depth=1, missing=np.nan)
    function.itself = function
    for change in (
        lambda: function.weights.fill(2),
        lambda: setattr(function, "bias", function.bias + 1),
        lambda: setattr(function, "depth", 1.0),
        lambda: setattr(function, "network", stax.Dense(1)),
        lambda: setattr(function, "network", stax.Dense(1, 2.0)),
    ):
        before = constants.snapshot(function)
        assert {before} == {constants.snapshot(function)}
        change()
        assert constants.snapshot(function) != before
    bias, snapshot = weakref.ref(function.bias), constants.snapshot(function)
    del function.bias
    gc.collect()
    assert bias() is None
    assert snapshot != constants.snapshot(function)


def test_the_state_of_the_process_is_no_constant(monkeypatch):
    function = defined(
        "f = lambda: (sys.argv, os.environ, environ, log, lock, mesh)",
        sys=sys,
        os=os,
        environ=os.environ,
        log=logging.getLogger("ntkbatch"),
        lock=threading.Lock(),
        mesh=jax.sharding.Mesh(jax.devices(), "devices"),
    )
    before = constants.of(function)
    monkeypatch.setenv("GAMMA", "2")
    monkeypatch.setattr(sys, "argv", [])
    function.__globals__["mesh"] = jax.sharding.Mesh(jax.devices()[:1], "devices")
    assert constants.of(function) == before


def test_code_is_the_same_however_it_is_laid_out():
    cell = defined("def f(x):\n  return np.exp(-x)", np=np)
    script = defined('import numpy as np\ndef f(x):\n  """Text."""\n  return np.exp(\n    -x\n  )')
    assert constants.of(cell) == constants.of(script) == constants.of(jax.jit(script))
