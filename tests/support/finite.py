"""Small finite networks, and their kernels straight from the definition."""

import string

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [0.6 * rng.standard_normal(shape) for shape in shapes]


def contracted(first, second, rank, trace_axes=(), diagonal_axes=()):
    """The kernel between two arrays of shape (*outputs, features), in NumPy."""
    traced, diagonal = ({axis % rank for axis in axes} for axes in (trace_axes, diagonal_axes))
    left = string.ascii_lowercase[:rank]
    right = "".join(a if i in traced | diagonal else a.upper() for i, a in enumerate(left))
    out = "".join(
        "" if i in traced else a if i in diagonal else a + a.upper() for i, a in enumerate(left)
    )
    mean = np.prod([first.shape[axis] for axis in traced])
    return np.einsum(f"{left}z,{right}z->{out}", first, second) / mean


def jacobian(f, params, x, **kwargs):
    """For each output, an array (*output, all parameters)."""
    leaves, treedef = jax.tree.flatten(params)

    def flat(leaves, x):
        outputs = f(treedef.unflatten(leaves), x, **kwargs)
        parts = jax.jacrev(lambda leaves: f(treedef.unflatten(leaves), x, **kwargs))(leaves)
        return jax.tree.map(
            lambda y, js: jnp.concatenate([j.reshape(*y.shape, -1) for j in js], -1), outputs, parts
        )

    with jax.default_matmul_precision("highest"):  # A GPU would round to TF32.
        return jax.tree.map(np.asarray, jax.jit(flat)(leaves, x))


def explicit_ntk(f, params, x1, x2, trace_axes=(), diagonal_axes=(), **kwargs):
    first = jacobian(f, params, x1, **kwargs)
    second = first if x2 is None else jacobian(f, params, x2, **kwargs)
    return jax.tree.map(
        lambda a, b: contracted(a, b, a.ndim - 1, trace_axes, diagonal_axes), first, second
    )


def mlp(p, x):
    return jnp.tanh(1.3 * (x @ p[0]) + 0.4 * p[1][None]) @ (p[2] / 2)


def batch_norm(p, x):
    h = x @ p[0]
    h = (h - h.mean(0, keepdims=True)) / h.std(0, keepdims=True)
    return jnp.tanh(h + p[1][None]) @ p[2]


def dropout(p, x, rng):
    h = jnp.tanh(x @ p[0] + p[1][None])
    return jnp.where(jax.random.bernoulli(rng, 0.6, h.shape), h / 0.6, 0) @ p[2]


MLP_SHAPES = (3, 5), (5,), (5, 2)


def _convolutions(p, x):
    layout = ("NHWC", "HWIO", "NHWC")
    h = lax.conv_general_dilated(x, p[0], (2, 1), "SAME", None, (1, 2), layout)
    h = jax.nn.relu(h * p[1][None, None, None] + p[2][None, None, None])
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 2, 1, 1), (1, 1, 1, 1), "SAME")
    h = h.transpose(0, 3, 1, 2)  # Then grouped, transposed and cropped, with channels first.
    h = lax.conv_general_dilated(h, p[3], (1, 1), [(1, 0), (-1, 2)], (2, 1), None, None, 2)
    return jnp.sin(h).mean((2, 3))


def _shared(p, x):
    h = jnp.tanh(jnp.tanh(x @ p[0]) @ (2 * p[0]))  # Twice the same way.
    h = jnp.tanh(jnp.tanh(h @ p[1]) @ p[1].T)  # Tied.
    return h @ p[2] + x[:, :2] * p[2][:1] + jnp.sum(p[3] ** 2)  # In a product and beside it.


def _attention(p, x):
    n, t, d = x.shape
    h = (x.reshape(n * t, d) @ p[0].reshape(d, -1)).reshape(n, t, 2, 2)
    weights = jax.nn.softmax(
        jnp.einsum("nthd,nshd->nhts", h, jnp.einsum("hde,nthe->nthd", p[1], h))
    )
    first, second = jnp.split(jnp.einsum("nhts,nshd->nthd", weights, h), 2, -1)
    return (first * jnp.cos(second)).sum(1)[..., 0]


def _embedding(p, ids):
    h = 2 * p[0][ids] + jnp.take(p[1], jnp.arange(ids.shape[1]), axis=0)[None]
    h += jnp.take(p[0], ids[:, ::-1] + 2, axis=0, mode="fill", fill_value=0)
    h *= jnp.take(p[2], ids[:, :1] + 3, axis=1, mode="clip").transpose(1, 2, 0)
    return jnp.tanh(h).mean(1)


def _tied_embedding(p, ids):
    return jnp.tanh(p[0][ids].sum(1)) @ p[0].T


def _recurrent(p, x):
    def step(h, token):
        return jnp.tanh(h @ p[1] + token), None

    tokens = jnp.swapaxes(x @ p[0], 0, 1)
    return lax.scan(step, jnp.zeros(tokens.shape[1:]), tokens)[0] @ p[2]


@jax.custom_vjp
def _blunt(x):
    return jnp.sin(x)


_blunt.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x) / 2,))


def _wrapped(p, x):
    h = jax.checkpoint(lambda w, x: jax.nn.gelu(jax.jit(jnp.dot)(x, w)))(p[0], x)
    return _blunt(h + p[1][None]) @ (p[2] / jnp.linalg.norm(p[2]))


def _by_place(p, x):
    return mlp(p, x) * jnp.arange(1, len(x) + 1)[:, None] + jnp.roll(mlp(p, x), 1, 0)


# name: (f, shapes of the parameters, shape of an example, whether examples are independent)
NETWORKS = {
    "mlp": (mlp, MLP_SHAPES, (3,), True),
    "convolutions": (_convolutions, ((3, 2, 2, 4), (4,), (4,), (2, 2, 2, 3)), (5, 4, 2), True),
    "shared": (_shared, ((3, 3), (3, 4), (3, 2), (2,)), (3,), True),
    "attention": (_attention, ((3, 2, 2), (2, 2, 2)), (4, 3), True),
    "embedding": (_embedding, ((7, 2), (9, 2), (2, 8)), (5,), True),
    "tied_embedding": (_tied_embedding, ((7, 2),), (2,), True),
    "recurrent": (_recurrent, ((2, 3), (3, 3), (3, 2)), (4, 2), True),
    "recomputed": (jax.checkpoint(_recurrent), ((2, 3), (3, 3), (3, 2)), (4, 2), True),
    "wrapped": (_wrapped, MLP_SHAPES, (3,), True),
    "batch_norm": (batch_norm, MLP_SHAPES, (3,), False),
    "by_place": (_by_place, MLP_SHAPES, (3,), False),
}


def case(name, n1=4, n2=3):
    """f, params, x1 and x2."""
    f, shapes, example, _ = NETWORKS[name]
    sets = draw((n1, *example), (n2, *example), seed=1)
    if "embedding" in name:
        sets = [np.random.default_rng(i).integers(0, 7, x.shape) for i, x in enumerate(sets)]
    return f, draw(*shapes), *sets
