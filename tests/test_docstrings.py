"""Every public function and class says what it gives, and shows it in an example that runs."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiling import unoptimized

import ntkbatch as nb
import ntkbatch.sklearn
from ntkbatch import stax


def public():
    for module in (nb, nb.predict, ntkbatch.sklearn, stax):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value
    kernel_fn = stax.Identity().kernel_fn
    yield "kernel_fn", type(kernel_fn).__call__
    for owner in (type(nb.batch(kernel_fn)), nb.predict.Posterior, nb.Kernel, nb.FeatureMap):
        for name, value in vars(owner).items():
            if inspect.isfunction(value) and not name.startswith("_"):
                yield f"{owner.__name__}.{name}", value


PUBLIC = dict(public())


@pytest.mark.parametrize("name", PUBLIC)
def test_it_says_what_it_returns_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC[name]
    if inspect.isfunction(value) or (isinstance(value, type) and hasattr(value, "kernel_fn")):
        assert "Returns" in value.__doc__
    names = {"jax": jax, "jnp": jnp, "np": np, "nb": nb, "stax": stax}
    examples = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with unoptimized():
        failed, tried = runner.run(examples)
    assert tried and not failed
