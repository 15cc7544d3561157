"""Monte Carlo estimates and Taylor expansions against a running neural-tangents."""

import inspect

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized
from support.kernels import examples

import ntkbatch as nb
from ntkbatch import stax

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("x64")]
KEY = jax.random.PRNGKey(3)


@pytest.fixture(autouse=True)
def compile_quickly():
    with unoptimized():
        yield


def plain(s):
    return s.serial(s.Conv(3, (2,), b_std=0.1), s.Erf(), s.Flatten(), s.Dense(2))


def dropped(s):
    return s.serial(s.Dense(5), s.Relu(), s.Dropout(0.6), s.Flatten(), s.Dense(2))


def forked(s):
    return s.serial(s.Dense(3), s.FanOut(2), s.parallel(s.Relu(), s.Flatten()))


def graphs(s):
    return s.serial(s.Dense(3), s.Aggregate(), s.Erf(), s.GlobalAvgPool())


@pytest.mark.parametrize("name", ["linearize", "taylor_expand", "monte_carlo_kernel_fn"])
def test_signatures(nt, name):
    def arguments(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.name == "implementation" or p.default) for p in found]

    assert arguments(nb) == arguments(nt)


@pytest.mark.parametrize(
    ("build", "n2", "get", "options"),
    [
        (plain, 2, None, {}),
        (plain, None, "ntk", {"batch_size": 2, "trace_axes": (), "vmap_axes": 0}),
        (dropped, None, ("ntk", "nngp"), {}),
        (dropped, 4, None, {"trace_axes": (), "diagonal_axes": (1,)}),
        (forked, 2, "ntk", {}),
        (forked, 2, None, {}),
        (graphs, 2, "ntk", {}),
    ],
)
def test_the_same_estimates_from_the_same_key(nt, build, n2, get, options):
    x1, x2 = examples(4, 3, 2), n2 and examples(n2, 3, 2, seed=1)
    keywords = {"pattern": (examples(4, 3, 3), examples(2, 3, 3))} if build is graphs else {}
    n_samples = 2 if build is forked else [3, 1]  # Its generator fails on several outputs.

    def means(library, layers):
        init_fn, apply_fn, _ = build(layers)
        kernel_fn = library.monte_carlo_kernel_fn(
            init_fn, apply_fn, KEY, n_samples, device_count=0, **options
        )
        found = kernel_fn(x1, x2, get, **keywords)
        return found if build is forked else list(found)

    def outline(tree):
        """With `get=None` it leaves the name of the empirical kernels' class."""
        return repr(jax.tree.map(np.shape, tree)).replace("Empirical", "MonteCarlo")

    ours, theirs = means(nb, stax), means(nt, nt.stax)
    assert outline(ours) == outline(theirs)
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))


def test_expansions(nt):
    init_fn, apply_fn, _ = plain(stax)
    x = examples(4, 3, 2)
    start, moved = (init_fn(key, x.shape)[1] for key in jax.random.split(KEY))

    def values(library):
        functions = [library.taylor_expand(apply_fn, start, degree) for degree in (0, 3)]
        return [jax.jit(f)(moved, x) for f in (library.linearize(apply_fn, start), *functions)]

    assert_close(values(nb), values(nt))
