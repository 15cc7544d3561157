"""Our layers against a running neural-tangents."""

import inspect

import jax
import numpy as np
import pytest
from support import signatures
from support.agreement import assert_close
from support.networks import NETWORKS
from support.nt import natural
from support.oracle import assert_agrees, is_everyday

from ntkbatch import stax
from ntkbatch._core import compat
from ntkbatch._core.kernel import MATRICES, Kernel

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("x64")]


def assert_same_kernel(ours, theirs):
    for field, expected in theirs.asdict().items():
        if field in MATRICES and expected is not None:
            assert_close(getattr(ours, field), expected, 1e-9)
        elif field != "x1_is_x2":
            assert getattr(ours, field) == expected, field


def test_the_stored_signatures_are_current(nt):
    assert signatures.of(nt.stax) == signatures.stored()


def test_kernel_fields(nt):
    assert list(inspect.signature(Kernel).parameters) == list(
        inspect.signature(nt.Kernel).parameters
    )


@pytest.mark.parametrize("name", ["activations", "standard", "residual", "channels_first"])
def test_kernel_and_params(nt, name):
    ours, theirs = (NETWORKS[name].build(module) for module in (stax, nt.stax))
    x1, x2 = NETWORKS[name].inputs()
    assert_same_kernel(ours[2](x1, x2), natural(jax.jit(theirs[2])(x1, x2)))
    found, expected = (net[0](jax.random.PRNGKey(1), x1.shape) for net in (ours, theirs))
    assert found[0] == expected[0]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-12), found[1], expected[1])


@pytest.mark.parametrize(
    ("name", "precision", "backend"),
    [
        (name, precision, backend)
        for name, case in NETWORKS.items()
        for precision in ("float32", "float64")
        for backend in ("reference", "xla")[: 1 + case.fused]
        if not is_everyday(name, precision, backend)
    ],
)
def test_the_stored_kernels_that_are_slow_to_compile(name, precision, backend):
    with compat.enable_x64(precision == "float64"):
        assert_agrees(name, precision, backend)


def test_kernel_methods(nt):
    case = NETWORKS["spatial_output"]
    ours = case.build(stax)[2](*case.inputs())
    theirs = natural(jax.jit(case.build(nt.stax)[2])(*case.inputs()))
    for method, args in [
        ("reverse", ()),
        ("transpose", ()),
        ("transpose", ((1, 0),)),
        ("slice", (np.s_[1:3], np.s_[:1])),
        ("__getitem__", (np.s_[1:, 2, ::-2],)),
        *((name, (1.5,)) for name in ("__mul__", "__rmul__", "__truediv__", "__add__", "__sub__")),
        ("__neg__", ()),
    ]:
        assert_same_kernel(getattr(ours, method)(*args), getattr(theirs, method)(*args))
    masks = [x[..., :1] > 0 for x in case.inputs()]
    constants = np.arange(8.0).reshape(4, 2), np.arange(8.0).reshape(4, 2) ** 2
    product = (*constants, False, (((2,), (0,)), ((), ())))
    for method, args in (("mask", masks), ("dot_general", product)):
        found, expected = (getattr(k, method)(*args) for k in (ours, theirs))
        for field in MATRICES:
            assert_close(getattr(found, field), getattr(expected, field), 1e-9)


def test_its_kernel_as_input(nt):
    x1, x2 = NETWORKS["spatial_output"].inputs()
    middle = jax.jit(NETWORKS["spatial_output"].build(nt.stax)[2])(x1, x2)
    ours, theirs = (s.serial(s.Conv(1, (2, 3)), s.GlobalAvgPool())[2] for s in (stax, nt.stax))
    assert_same_kernel(ours(middle), jax.jit(theirs)(middle))


def test_the_algebra_of_diagonals(nt):
    def table(s):
        values = [s.Diagonal(a, b) for a in s.Bool for b in s.Bool]
        found = [c for a in values for b in values for c in (a >> b, a << b, a & b)]
        return [(c.input, c.output, bool(c)) for c in found]

    assert table(stax) == table(nt.stax)
