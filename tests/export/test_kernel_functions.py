"""Kernel functions without `batch`, through `jax.export`."""

import functools
import pathlib

import jax
import numpy as np
import pytest
from support import catalogue
from support.activations import ACTIVATIONS, side_by_side
from support.agreement import assert_close
from support.catalogue import Case, after_dense, attention, conv, dense, merged, weights
from support.exporting import assert_portable, exported, like
from support.kernels import examples, mlp, mlp_ntk
from support.networks import NETWORKS
from support.oracle import STORED

from ntkbatch import stax
from ntkbatch._backends.xla import backend as xla

with np.load(pathlib.Path(__file__).parents[1] / "oracle" / "catalogue.npz") as archive:
    CATALOGUE = dict(archive)


def windows(s, name):
    return [
        conv(s, name, (2, 2), None, "CIRCULAR", **catalogue.STANDARD),
        conv(s, name, (2, 1), (1, 2), "VALID"),
        conv(s, name, (2, 2), (2, 1), **catalogue.SHUFFLED),
    ]


def across_examples(s):
    joined = merged(s, s.FanInConcat(0), dense(s), dense(s))
    return [s.LayerNorm((1, 3)), joined, s.Index(s.Slice[1:, ::2, 0]), s.Dropout(0.7)]


def of_network(name):
    net = NETWORKS[name]
    return Case(net.build, net.example, batch_axis=net.batch_axis)


# One for each way of computing a kernel: in closed form, by a series, by quadrature, by autodiff.
KINDS = "Sign", "Gelu", "Polynomial", "ElementwiseNumerical", "Elementwise", "ExpNormalized"
SOME_ACTIVATIONS = [ACTIVATIONS[name] for name in KINDS]

# Only the examples are symbolic, so options that differ along positions alone share a network.
FURTHER = {
    **{
        name: after_dense(functools.partial(windows, name=name), masked=True)
        for name in ("Conv", "ConvLocal", "ConvTranspose")
    },
    "masked pools": after_dense(
        lambda s: [s.AvgPool((2, 2), (2, 1), "SAME"), s.SumPool((2, 1)), s.Flatten()], masked=True
    ),
    "pools of local": after_dense(
        lambda s: [conv(s, "ConvLocal"), s.SumPool((2, 2), None, "CIRCULAR"), s.GlobalAvgPool()]
    ),
    "statistics of the batch": after_dense(
        lambda s: [s.LayerNorm((0, 2, 3)), s.LayerNorm((0, 1, 2, 3)), s.GlobalSumPool()],
        masked=True,
    ),
    "masked examples": after_dense(across_examples, masked=True, second="many"),
    **{
        option: after_dense(across_examples, second="none", options=((option, value),))
        for option, value in (("diagonal_batch", False), ("diagonal_spatial", True))
    },
    "masked loop": after_dense(
        lambda s: [s.repeat(merged(s, s.FanInSum(), conv(s), s.Identity()), 2)], masked=True
    ),
    "full graphs": after_dense(
        lambda s: [s.Aggregate(1, to_dense=lambda p: p**2)],
        pattern=catalogue.adjacency(3),
        masked=True,
        options=(("diagonal_batch", False),),
    ),
    "edges of a grid": after_dense(
        lambda s: [s.Aggregate(implementation="SPARSE")], pattern=catalogue.edges(3, 2)
    ),
    "masked linear maps": after_dense(
        lambda s: [
            s.ImageResize((-1, 3, 4, -1), "nearest"),
            s.Index(s.Slice[::-1]),
            s.DotGeneral(rhs=weights(3), dimension_numbers=(((1,), (0,)), ((), ()))),
            s.DotGeneral(rhs=weights(4), dimension_numbers=(((), ()), ((1,), (0,)))),
        ],
        masked=True,
    ),
    "unbounded attention": after_dense(
        lambda s: [attention(s, attention_mechanism="RELU", pos_emb_type="SUM")],
        masked=True,
        options=(("diagonal_batch", False),),
    ),
    "attention first": catalogue.grid()["attention first"],
    "unequal sizes": after_dense(
        lambda s: [conv(s, "ConvTranspose", strides=(2, 1)), attention(s), s.GlobalSumPool()],
        second=(2, 3, 2),
    ),
    "activations": Case(
        lambda s: s.serial(
            side_by_side(s, s.Dense(3, 0.5), [s.serial(f(s), dense(s)) for f in SOME_ACTIVATIONS]),
            s.FanInSum(),
        ),
        (4,),
    ),
    **{name: of_network(name) for name in ("strided", "readouts", "volume", "channels_first")},
}


def exported_and_direct(case):
    """The NTK of a case, by a program for any sizes and by the kernel function, still to be run."""
    x1, x2, keywords = case.inputs()
    graphs = keywords.pop("pattern", (None, None))
    n, m = jax.export.symbolic_shape("n + 1, m + 1")  # Some cases drop an example.
    sets = (x1, graphs[0]), (x2, graphs[1])
    sizes = n, n if x2 is None else m
    specs = [
        jax.tree.map(lambda x, size=size: like(x, size, case.batch_axis), part)
        for part, size in zip(sets, sizes, strict=True)
    ]

    def ntk(first, second):
        pattern = {"pattern": (first[1], second[1])} if case.pattern else {}
        return case.kernel(stax, first[0], second[0], keywords | pattern)["ntk"]

    program = jax.export.export(jax.jit(ntk))(*specs)
    return program.call(*sets), lambda: jax.jit(ntk)(*sets)


@pytest.mark.parametrize("name", catalogue.EVERYDAY)
def test_layers_agree_with_neural_tangents(name, x64):
    assert_close(exported_and_direct(catalogue.EVERYDAY[name])[0], CATALOGUE[f"{name}/ntk"], 1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("name", FURTHER)
def test_further_layers_and_options(name, x64):
    found, direct = exported_and_direct(FURTHER[name])
    assert_close(found, direct(), 1e-9)


@pytest.mark.parametrize("name", [pytest.param("flat", marks=pytest.mark.thorough), "myrtle"])
def test_fused_images_in_several_blocks(name, monkeypatch):
    monkeypatch.setattr(xla, "_pairs_per_block", lambda *_: 2)
    x1, x2 = (x.astype(np.float32) for x in NETWORKS[name].inputs())
    kernel_fn = NETWORKS[name].build(stax).kernel_fn
    call = exported(lambda a, b: kernel_fn(a, b, "ntk"), x1, x2)
    assert_close(call(x1, x2), STORED[f"{name}/ntk"], 1e-5)


def test_blocks_at_any_size(monkeypatch):
    monkeypatch.setattr(xla, "_pairs_per_block", lambda *_: 16)
    x, kernel_fn = examples(14, 6), mlp().kernel_fn
    call = exported(lambda a, b: (kernel_fn(a, b, "ntk"), kernel_fn(a, None, "ntk")), x, x)
    for n1, n2 in [(1, 9), (14, 3)]:
        between, within = call(x[:n1], x[-n2:])
        assert_close(between, mlp_ntk(x[:n1], x[-n2:]), 1e-5)
        assert_close(within, mlp_ntk(x[:n1]), 1e-5)


def test_sets_with_different_symbols_may_turn_out_equal():
    kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1)).kernel_fn
    x = np.ones((3, 2), np.float32)
    call = exported(lambda a, b: tuple(kernel_fn(a, b, ("nngp", "x1_is_x2"))), x, x)
    for x2, equal in [(x, True), (2 * x, False), (x[:2], False)]:
        nngp, flag = call(x, x2)
        assert flag == equal
        assert_close(nngp, x2[0, 0] * (1 + equal * np.eye(3, len(x2))) / 2, 1e-6)


def test_fixed_shapes_leave_the_native_path_too():
    x, w = examples(5, 3), np.float32([1, 2])
    function = jax.jit(jax.vmap(lambda w, x: mlp(w).kernel_fn(x, None, "ntk"), (0, None)))
    with jax.default_device(jax.devices("cpu")[0]):
        assert "@ntkbatch_kernels" in function.lower(w, x).as_text()
        program = jax.export.export(function, platforms=["cpu"])(w, x)
        assert_close(program.call(w, x), np.multiply.outer(w**4, mlp_ntk(x)), 1e-5)
    assert_portable(program)


def test_double_precision_inside():
    x = examples(4, 3)
    ntk = functools.partial(mlp().kernel_fn, get="ntk")
    plain, double = exported(lambda a: (ntk(a), ntk(a, compute_dtype="float64")), x)(x)
    assert_close(plain, mlp_ntk(x), 1e-5)
    assert_close(double, mlp_ntk(x), 1e-7)


def test_only_the_examples_may_be_open():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, d"), np.float32)
    with pytest.raises(ValueError, match="Only the number of examples"):
        jax.export.export(jax.jit(lambda x: mlp().kernel_fn(x, None, "ntk")))(spec)


def test_picking_examples_needs_a_promise_that_they_exist():
    kernel_fn = stax.serial(stax.Dense(1), stax.Index([2, 0])).kernel_fn
    function, x = jax.jit(lambda x: kernel_fn(x, None, "nngp")), examples(4, 3)
    with pytest.raises(IndexError, match="'n >= 3'"):
        jax.export.export(function)(like(x, *jax.export.symbolic_shape("n")))
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 3"])
    found = jax.export.export(function)(like(x, n)).call(x)
    assert_close(found, x[[2, 0]] @ x[[2, 0]].T / 3, 1e-6)
