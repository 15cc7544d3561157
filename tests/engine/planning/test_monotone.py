"""Any shapes and limit get a plan or a refusal, and more memory is never much slower."""

import math

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from support.agreement import assert_close
from support.compiling import usual_buffers
from support.kernels import examples, logged_plans, mlp, rbf

import ntkbatch as nb
from ntkbatch._core.traits import Traits
from ntkbatch._engine.jobs.job import BlockSpec, Job
from ntkbatch._engine.options import HOST_LOOPS, BatchOptions
from ntkbatch._engine.planning import scheduler, timing
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._engine.planning.resources import Resources

FLOAT = np.dtype(np.float32)


class Invented:
    """A profiler whose estimates are off by a factor, and miss a fixed amount."""

    def __init__(self, features, per_pair, factor, fixed):
        self.features, self.per_pair, self.factor, self.fixed = features, per_pair, factor, fixed
        self.compiles = 0

    def estimate(self, tile):
        pairs, examples = math.prod(tile), sum(tile) * self.features
        elements = self.per_pair * pairs + examples
        return Cost(4 * elements, 4 * elements, 2 * pairs * self.features, 20, 20)

    def model(self):
        return self.estimate

    def measure(self, tile, strategy):
        self.compiles += 1
        moved = 4 * sum(tile) * self.features * (strategy in HOST_LOOPS)
        return int(self.factor * self.estimate(tile).scratch) + self.fixed + moved


def powers(low, high):
    return st.floats(low, high).map(lambda power: int(2**power))


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    n1=powers(0, 15),
    n2=st.none() | powers(0, 15),
    costs=st.tuples(powers(0, 17), powers(0, 20), st.floats(0.05, 20), powers(0, 24)),
    blocked=st.booleans(),
    staged=st.booleans(),
    on_device=st.booleans(),
    batch_size=st.sampled_from([0, 0, 24, 1000]),
    machine=st.sampled_from([(8e9, 2e11, 4e9, 2e6, 2**23, 2), (3e12, 5e13, 2.5e11, 5e5, 2**30, 0)]),
    limits=st.lists(powers(0, 36), min_size=6, max_size=6),
)
def test_more_memory_is_never_much_slower(
    n1, n2, costs, blocked, staged, on_device, batch_size, machine, limits
):
    sizes, features, alone = (n1, n2 or n1), costs[0], n2 is None
    inputs = (
        BlockSpec((sizes[0], features), FLOAT, (0, None)),
        BlockSpec((sizes[1], features), FLOAT, (None, 0)),
    )
    output = BlockSpec(sizes, FLOAT, (0, 1), (True, True))
    options = BatchOptions.checked(batch_size, 1, on_device, None, "auto", None, False, False)
    traits = Traits("xla", "")
    if blocked:
        traits = traits._replace(blocked=True, lanes=16, pair_seconds=1e-10 * sum(costs[:2]))
    job = Job(None, sizes, inputs, (output,), options, traits, None, square=alone, triangle=alone)
    copies = staged * sum(spec.nbytes for spec in inputs)
    # Times go wrong just above the limit at which one compiled program first fits.
    edge = output.nbytes + copies + Invented(*costs).measure((1, 1), "whole")
    seconds = []
    for limit in sorted({*limits, *(int(edge * f) for f in (0.5, 0.99, 1, 1.1, 1.5, 3, 9))}):
        resources = Resources(limit, "", timing.Machine(*machine), 1, (1, 1), output.nbytes, copies)
        profiler = Invented(*costs)
        try:
            decision = scheduler.schedule(job, resources, profiler)
        except nb.MemoryBudgetError as error:
            refusal = error
            assert not seconds, "Less memory was enough."
            assert refusal.needed_bytes > limit
        else:
            assert decision.plan.peak_bytes <= limit
            assert decision.seconds <= 1.5 * min(seconds, default=math.inf)
            seconds.append(decision.seconds)
        assert profiler.compiles <= 16
    assert seconds


def tiles(shape, *mebibytes):
    x, kernel_fn = jax.ShapeDtypeStruct(shape, FLOAT), mlp().kernel_fn
    with usual_buffers(), jax.default_device(jax.devices("cpu")[0]):
        batched = [nb.batch(kernel_fn, 0, 1, memory_limit=n * 2**20) for n in mebibytes]
        return [function.plan(x, None, "ntk").tile[0] for function in batched]


def test_inputs_that_barely_fit_are_streamed_rather_than_cut_small():
    least, more = tiles((1000, 3072), 8, 16)
    assert 16 <= least <= more


def test_very_wide_examples_get_a_useful_tile():
    assert tiles((300, 100_000), 16)[0] >= 4


@pytest.mark.thorough
def test_under_vmap_on_two_devices_the_limit_is_put_to_use():
    x, ws = examples(64, 64), np.float32([1, 2, 3, 4])

    def kernel(w):
        return nb.batch(rbf, 0, 2, memory_limit="256KiB")(x, x, w)

    with usual_buffers(), jax.default_device(jax.devices("cpu")[0]), logged_plans() as plans:
        jax.vmap(kernel)(ws)
    (plan,) = plans
    room = plan.memory_limit - plan.peak_bytes + plan.scratch_bytes
    assert room / 5 < plan.scratch_bytes <= room  # The next tile has four times the pairs.


def gaussian(x1, x2):
    x2 = x1 if x2 is None else x2
    return np.exp(-np.square(np.subtract(x1[:, None], x2[None])).sum(-1))


@pytest.mark.parametrize("function", [gaussian, rbf_kernel])
@pytest.mark.parametrize("count", [23, 100, 260])
def test_a_numpy_function_that_takes_none(function, count):
    x = examples(count, 3).astype(float)
    assert_close(nb.batch(function)(x, None), function(x, None))


def test_planning_a_numpy_function_keeps_to_the_limit():
    x, seen = examples(64, 20_000).astype(float), []

    def watched(x1, x2):
        if isinstance(x1, np.ndarray):
            seen.append(len(x1) * len(x1 if x2 is None else x2))
        return gaussian(x1, x2)

    nb.batch(watched, memory_limit="16MiB").plan(x, None)
    assert max(seen) * x[0].nbytes <= 2**24
