"""`alias_neural_tangents`."""

import importlib
import importlib.util
import json
import operator
import pathlib
import sys
import types

import numpy as np
import pytest

import ntkbatch as nb
import ntkbatch.typing


def aliased():
    return [name for name in sys.modules if name.partition(".")[0] == "neural_tangents"]


@pytest.fixture(autouse=True)
def _restored():
    before = {name: sys.modules.pop(name) for name in aliased()}
    yield
    for name in aliased():
        del sys.modules[name]
    sys.modules.update(before)


def test_every_form_of_import():
    nb.alias_neural_tangents()
    import neural_tangents as nt
    import neural_tangents.stax as s
    from neural_tangents import predict, stax
    from neural_tangents.stax import Dense

    assert s is stax is nt.stax is nb.stax and predict is nb.predict and Dense is s.Dense
    assert nt.batch is nt.utils.batch.batch is nb.batch
    assert all(importlib.util.find_spec(name) for name in aliased())
    names = json.loads((pathlib.Path(__file__).parent / "oracle/signatures.json").read_text())
    assert all(any(hasattr(m, n.split(".")[-1]) for m in (nt, stax, predict)) for n in names)
    starred = {}
    exec("from neural_tangents import *", starred)
    assert starred["Kernel"] is nb.Kernel


@pytest.mark.parametrize(
    ("path", "ours"),
    [
        ("_src.batching", "batch"),
        ("_src.empirical", "NtkImplementation"),
        ("_src.monte_carlo", "monte_carlo_kernel_fn"),
        ("_src.predict", "predict.Gaussian"),
        ("_src.stax", "stax.serial"),
        ("_src.stax.branching", "stax.FanInSum"),
        ("_src.stax.combinators", "stax.serial"),
        ("_src.stax.elementwise", "stax.Gaussian"),
        ("_src.stax.linear", "stax.Padding"),
        ("_src.stax.requirements", "stax.supports_masking"),
        ("_src.utils.kernel", "Kernel"),
        ("_src.utils.typing", "typing.InternalLayer"),
        ("utils.batch", "batch"),
        ("utils.empirical", "linearize"),
        ("utils.kernel", "Kernel"),
        ("utils.typing", "typing.Axes"),
    ],
)
def test_private_and_old_paths(path, ours):
    nb.alias_neural_tangents()
    module = importlib.import_module(f"neural_tangents.{path}")
    assert module is operator.attrgetter(path)(sys.modules["neural_tangents"])
    assert getattr(module, ours.split(".")[-1]) is operator.attrgetter(ours)(nb)


def test_it_changes_nothing_of_ours_and_a_second_call_changes_nothing_at_all():
    ours = nb, nb.stax, nb.predict, ntkbatch.typing
    before = [dict(vars(module)) for module in ours]
    nb.alias_neural_tangents()
    modules = {name: sys.modules[name] for name in aliased()}
    nb.alias_neural_tangents()
    assert modules == {name: importlib.import_module(name) for name in aliased()}
    assert before == [vars(module) for module in ours]


def test_it_refuses_after_the_real_package():
    sys.modules["neural_tangents"] = types.ModuleType("neural_tangents")
    with pytest.raises(RuntimeError, match="imported already"):
        nb.alias_neural_tangents()
    assert aliased() == ["neural_tangents"]


def test_what_we_lack_is_named():
    nb.alias_neural_tangents()
    import neural_tangents as nt

    with pytest.raises(ImportError, match=r"ntkbatch, which has no 'empirical_ntk_fn_tf'.*Keras"):
        from neural_tangents.experimental import empirical_ntk_fn_tf  # noqa: F401
    with pytest.raises(AttributeError, match="ntkbatch, which has no '_serial'"):
        _ = nt._src.batching._serial
    assert importlib.util.find_spec("neural_tangents.nothing") is None


def test_the_helpers_for_layers_of_your_own():
    nb.alias_neural_tangents()
    from neural_tangents._src.stax import requirements
    from neural_tangents._src.utils import utils

    a, b = (np.random.default_rng(n).normal(size=(n, 3, 3, 2, 2)) for n in (4, 5))
    q1, q2 = (np.einsum("nhhww->nhw", cov) for cov in (a, b))
    products = requirements.get_diagonal_outer_prods(a, b, True, False, operator.mul)
    np.testing.assert_allclose(products[0], np.einsum("nhw,niv->nhiwv", q1, q1), 1e-6)
    np.testing.assert_allclose(products[1], np.einsum("nhw,miv->nmhiwv", q1, q2), 1e-6)
    np.testing.assert_allclose(products[2], np.einsum("nhw,niv->nhiwv", q2, q2), 1e-6)
    sides = np.einsum("nhiwv->nhwiv", a)
    np.testing.assert_array_equal(utils.unzip_axes(a, 1), sides)
    np.testing.assert_array_equal(utils.zip_axes(sides, 1), a)
    np.testing.assert_array_equal(utils.make_2d(a, 1), sides.reshape(4, 6, 6))
    assert requirements.get_req(nb.stax.Dense(1).kernel_fn)["channel_axis"] == -1
