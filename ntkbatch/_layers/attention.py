"""Self-attention with infinitely many heads (Hron et al., arXiv:2006.10540).

Let A be the kernel that queries and keys read, V the one that values read, T_A and T_V their NTKs,
c = W_query_std W_key_std and w = W_value_std W_out_std. With `linear_scaling`, queries and keys
share weights, and the attention weights of each example tend to G = mechanism(c A(x, x)):

    K' = w^2 G1 V G2^T + b^2
    T' = w^2 G1 (2 V + T_V) G2^T + b^2

Without it, and with the "IDENTITY" mechanism, for <,> the sum over pairs of positions:

    K' = w^2 c^2 A <A, V> + b^2
    T' = w^2 c^2 ((4 A + T_A) <A, V> + A <T_A, V> + A <A, T_V>) + b^2

If it is causal, the keys after a query are hidden from it in G, and <,> sums up to the two queries.
"""

import enum
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments, covariance
from ntkbatch._core.types import AnyArray, Scalar, Shape
from ntkbatch._network import input_state
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import ALL_PAIRS, Requirements
from ntkbatch._network.state import Changes, Draw, KernelState, Keywords
from ntkbatch._network.static_function import StaticFunction
from ntkbatch._network.unary import Axial

_EXACT = lax.Precision.HIGHEST


class AttentionMechanism(enum.Enum):
    """The function that turns the products of queries and keys into attention weights.

    Example:
        >>> print(stax.AttentionMechanism.SOFTMAX.fn()(jnp.zeros(2)))
        [0.5 0.5]
    """

    SOFTMAX = "SOFTMAX"
    IDENTITY = "IDENTITY"
    ABS = "ABS"
    RELU = "RELU"

    def fn(self) -> Callable[[Array], Array]:
        """The function itself. A softmax runs over the last axis."""
        known: dict[str, Callable[[Array], Array]] = {
            "SOFTMAX": jax.nn.softmax,
            "ABS": jnp.abs,
            "RELU": jax.nn.relu,
        }
        return known.get(self.name, lambda logits: logits)


class PositionalEmbedding(enum.Enum):
    """How a trainable embedding of each position joins the input.

    Example:
        >>> stax.PositionalEmbedding("SUM") is stax.PositionalEmbedding.SUM
        True
    """

    NONE = "NONE"
    SUM = "SUM"
    CONCAT = "CONCAT"


class GlobalSelfAttention(Axial):
    """Multi-head dot-product attention over all positions. Hidden positions are no keys.

    Args:
        n_chan_out: Output channels of the finite network.
        n_chan_key: Channels of each head's queries and keys.
        n_chan_val: Channels of each head's values.
        n_heads: How many heads the finite network has.
        linear_scaling: True ties queries to keys and divides their product by `n_chan_key`. False
            divides by its square root, and has a kernel only under "IDENTITY".
        W_key_std: Standard deviation of the keys' weights.
        W_value_std: That of the values' weights.
        W_query_std: That of the queries' weights.
        W_out_std: That of the output's weights.
        b_std: That of the output's biases, or None for no biases.
        attention_mechanism: "SOFTMAX", "IDENTITY", "ABS" or "RELU".
        pos_emb_type: "NONE", "SUM" or "CONCAT".
        pos_emb_p_norm: The p in d = sum over axes of `|position - position'|^p`.
        pos_emb_decay_fn: The embeddings' covariance as a function of d. None makes them
            independent. The finite layer needs it to be positive semi-definite.
        n_chan_pos_emb: The embeddings' channels. None means as many as the input's.
        W_pos_emb_std: The embeddings' standard deviation.
        val_pos_emb: Whether values see the embeddings, as queries and keys do.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that counts channels.
        causal: Whether a position attends only to itself and to earlier ones, along one axis.

    Returns:
        A layer whose output has the input's positions, and `n_chan_out` channels.

    Example:
        >>> stax.GlobalSelfAttention(16, 4, 4, n_heads=2).init_fn(jax.random.key(0), (-1, 10, 3))[0]
        (-1, 10, 16)
    """

    _reads_mask = True
    _children = ("W_key_std", "W_value_std", "W_query_std", "W_out_std", "b_std", "W_pos_emb_std")
    n_chan_out: int
    n_chan_key: int
    n_chan_val: int
    n_heads: int
    linear_scaling: bool
    W_key_std: Scalar
    W_value_std: Scalar
    W_query_std: Scalar
    W_out_std: Scalar
    b_std: Scalar | None
    attention_mechanism: str
    pos_emb_type: str
    pos_emb_p_norm: float
    pos_emb_decay_fn: Callable[[Array], Array] | None
    n_chan_pos_emb: int | None
    W_pos_emb_std: Scalar
    val_pos_emb: bool
    causal: bool = False

    def __init__(
        self,
        n_chan_out: int,
        n_chan_key: int,
        n_chan_val: int,
        n_heads: int,
        linear_scaling: bool = True,
        W_key_std: Scalar = 1.0,
        W_value_std: Scalar = 1.0,
        W_query_std: Scalar = 1.0,
        W_out_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        attention_mechanism: str | AttentionMechanism = "SOFTMAX",
        pos_emb_type: str | PositionalEmbedding = "NONE",
        pos_emb_p_norm: float = 2,
        pos_emb_decay_fn: Callable[[Array], Array] | None = None,
        n_chan_pos_emb: int | None = None,
        W_pos_emb_std: Scalar = 1.0,
        val_pos_emb: bool = False,
        batch_axis: int = 0,
        channel_axis: int = -1,
        *,
        causal: bool = False,
    ) -> None:
        positive, scalar, choice = arguments.positive, arguments.scalar, arguments.choice
        self._set(
            n_chan_out=positive("n_chan_out", n_chan_out),
            n_chan_key=positive("n_chan_key", n_chan_key),
            n_chan_val=positive("n_chan_val", n_chan_val),
            n_heads=positive("n_heads", n_heads),
            linear_scaling=bool(linear_scaling),
            W_key_std=scalar("W_key_std", W_key_std),
            W_value_std=scalar("W_value_std", W_value_std),
            W_query_std=scalar("W_query_std", W_query_std),
            W_out_std=scalar("W_out_std", W_out_std),
            b_std=None if b_std is None else scalar("b_std", b_std),
            attention_mechanism=choice("mechanism", attention_mechanism, AttentionMechanism),
            pos_emb_type=choice("pos_emb_type", pos_emb_type, PositionalEmbedding),
            pos_emb_p_norm=float(scalar("pos_emb_p_norm", pos_emb_p_norm)),
            pos_emb_decay_fn=None if pos_emb_decay_fn is None else StaticFunction(pos_emb_decay_fn),
            n_chan_pos_emb=n_chan_pos_emb and positive("n_chan_pos_emb", n_chan_pos_emb),
            W_pos_emb_std=scalar("W_pos_emb_std", W_pos_emb_std),
            val_pos_emb=bool(val_pos_emb),
        )
        self._set_axes(batch_axis, channel_axis)
        if arguments.flag("causal", causal):
            self._set(causal=True)

    def _requirements(self) -> Requirements:
        opaque = self.pos_emb_decay_fn is not None
        return Requirements(self.batch_axis, self.channel_axis, ALL_PAIRS, opaque=opaque)

    def _embedding_width(self, shape: Shape) -> int:
        return shape[self.channel_axis] if self.n_chan_pos_emb is None else self.n_chan_pos_emb

    def _with_width(self, shape: Shape, width: int) -> Shape:
        return covariance.with_size(shape, self.channel_axis, width)

    def _shape(self, shape: Shape, who: str) -> Shape:
        if self.pos_emb_type == "SUM" and self._embedding_width(shape) != shape[self.channel_axis]:
            raise ValueError(
                f"{who} adds embeddings of {self.n_chan_pos_emb} channels to an input of "
                f"{shape[self.channel_axis]}. Leave `n_chan_pos_emb` out, or use 'CONCAT'."
            )
        if self.causal and len(shape) != 3:
            raise ValueError(
                f"{who} is causal, and needs one axis of positions, but its input has the shape "
                f"{shape}. Reshape the data to a sequence."
            )
        return self._with_width(shape, self.n_chan_out)

    def _params(self, rng: Array, shape: Shape) -> Params:
        keys, normal = jax.random.split(rng, 6), jax.random.normal
        width, extra = shape[self.channel_axis], self._embedding_width(shape)
        joined = width + extra if self.pos_emb_type == "CONCAT" else width
        to_keys = (self.n_heads, joined, self.n_chan_key)
        table = covariance.with_size(self._with_width(shape, extra), self.batch_axis, 1)
        bias = self._with_width((1,) * len(shape), self.n_chan_out)
        return (
            None if self.linear_scaling else normal(keys[0], to_keys),
            normal(keys[1], to_keys),
            normal(keys[2], (self.n_heads, joined if self.val_pos_emb else width, self.n_chan_val)),
            normal(keys[3], (self.n_heads * self.n_chan_val, self.n_chan_out)),
            None if self.b_std is None else normal(keys[4], bias),
            None if self.pos_emb_type == "NONE" else normal(keys[5], table),
        )

    def _attend(self, logits: Array, hidden: Array | None) -> Array:
        """The attention weights. Keys are on the last axis."""
        if self.causal:
            later = jnp.broadcast_to(~np.tri(logits.shape[-1], dtype=bool), logits.shape)
            hidden = later if hidden is None else hidden | later
        if hidden is not None:
            softmax = self.attention_mechanism == "SOFTMAX"
            logits = jnp.where(hidden, jnp.finfo(logits.dtype).min / 2 if softmax else 0, logits)
        return AttentionMechanism(self.attention_mechanism).fn()(logits)

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        self._shape(x.shape, who)
        W_query, W_key, W_value, W_out, b, table = params
        assert W_key is not None and W_value is not None and W_out is not None
        axes = self.batch_axis, self.channel_axis

        def rows(a: Array) -> Array:
            a = jnp.moveaxis(a, axes, (0, -1))
            return a.reshape(a.shape[0], math.prod(a.shape[1:-1]), a.shape[-1])

        def heads(a: Array, W: Array, std: Scalar) -> Array:
            return std / math.sqrt(a.shape[-1]) * jnp.einsum("npc,hcd->nhpd", a, W)

        plain = embedded = rows(x)
        if table is not None:
            table = self.W_pos_emb_std * rows(table)
            if self.pos_emb_decay_fn is not None:
                spatial = [x.shape[axis] for axis in self._spatial_axes(x.ndim)]
                covariances = _by_side(self._decay(spatial, table.dtype), len(spatial))
                table = jnp.einsum("pq,nqc->npc", _root(covariances, who), table)
            table = jnp.broadcast_to(table, (*plain.shape[:2], table.shape[-1]))
            summed = self.pos_emb_type == "SUM"
            embedded = plain + table if summed else jnp.concatenate([plain, table], -1)
        queries = heads(embedded, W_key if W_query is None else W_query, self.W_query_std)
        keys = heads(embedded, W_key, self.W_key_std)
        values = heads(embedded if self.val_pos_emb else plain, W_value, self.W_value_std)
        logits = jnp.einsum("nhpd,nhqd->nhpq", queries, keys)
        logits /= self.n_chan_key ** (1 if self.linear_scaling else 0.5)
        hidden = (
            None if mask is None else rows(self._output_mask(mask, x.shape))[:, None, None, :, 0]
        )
        mixed = jnp.einsum("nhpq,nhqd->npdh", self._attend(logits, hidden), values)
        y = mixed.reshape(*plain.shape[:2], len(W_out)) @ W_out
        y *= self.W_out_std / math.sqrt(len(W_out))
        spatial = [x.shape[axis] for axis in self._spatial_axes(x.ndim)]
        y = jnp.moveaxis(y.reshape(y.shape[0], *spatial, self.n_chan_out), (0, -1), axes)
        return y if b is None or self.b_std is None else y + self.b_std * b

    def _mask(self, mask: Array, shape: Shape) -> Array:
        return mask.all(self.channel_axis, keepdims=True)

    def _describe(self, k: KernelState, who: str) -> Changes:
        if not self.linear_scaling and self.attention_mechanism != "IDENTITY":
            raise NotImplementedError(
                f"{who} has no known kernel for {self.attention_mechanism!r} with "
                "linear_scaling=False. Use linear_scaling=True, or the 'IDENTITY' mechanism."
            )
        if self.pos_emb_type != "NONE":
            k.require_square(who)
        return {"is_gaussian": True, "origin": who, "weights": frozenset([Draw(who)])}

    def _decay(self, spatial: Sequence[int], dtype: np.dtype) -> Array:
        """The covariance of unit embeddings, with the spatial axes in pairs."""
        grid = np.indices([side for side in spatial for _ in range(2)], dtype)
        distance = (np.abs(grid[::2] - grid[1::2]) ** self.pos_emb_p_norm).sum(0)
        if self.pos_emb_decay_fn is None:
            table: AnyArray = (grid[::2] == grid[1::2]).all(0)
        else:
            table = self.pos_emb_decay_fn(jnp.asarray(distance))
        return jnp.broadcast_to(jnp.asarray(table, dtype), distance.shape)

    def _embedded(self, k: KernelState) -> KernelState:
        """The kernel of the input joined with the embeddings."""
        if self.pos_emb_type == "NONE":
            return k
        table = self._decay(k.spatial, k.nngp.dtype)
        own = added = 1.0
        if self.pos_emb_type == "CONCAT":
            width, extra = k.shape1[k.channel_axis], self._embedding_width(k.shape1)
            own, added = width / (width + extra), extra / (width + extra)
        table = added * self.W_pos_emb_std**2 * table
        joined = k.map(lambda matrix: own * matrix + jnp.broadcast_to(table, matrix.shape))
        return joined if k.mask1 is None else joined.hidden(k.mask1, k.mask2)

    def _rule(self, k: KernelState) -> KernelState:
        if k.ntk is not None:
            k = k.replace(ntk=jnp.broadcast_to(k.ntk, k.nngp.shape))
        count, embedded = len(k.spatial), self._embedded(k)
        A, V = (
            {m.name: _by_side(m.value, count) for m in covariance.matrices(state)}
            for state in (embedded, embedded if self.val_pos_emb else k)
        )
        mixed = self._tied(k, A, V) if self.linear_scaling else self._untied(A, V)
        w_var = (self.W_value_std * self.W_out_std) ** 2
        b_var = 0.0 if self.b_std is None else self.b_std**2
        shapes = {name: getattr(k, name).shape for name in mixed}
        return k.replace(
            **{name: w_var * _in_pairs(m, shapes[name], count) + b_var for name, m in mixed.items()}
        )

    def _tied(self, k: KernelState, A: dict[str, Array], V: dict[str, Array]) -> dict[str, Array]:
        def weights(cov: Array, mask: Array | None) -> Array:
            logits = self.W_query_std * self.W_key_std * k.of_each_example(cov)
            if mask is None:
                return self._attend(logits, None)
            hidden = input_state.channels_last(mask, k).reshape(
                logits.shape[0], 1, logits.shape[-1]
            )
            return self._attend(logits, hidden)

        first = weights(A["cov1"], k.mask1)
        G = first, weights(A["cov2"], k.mask2) if "cov2" in A else first
        if "ntk" in V:
            V = V | {"ntk": 2 * V["nngp"] + V["ntk"]}
        mixed = {}
        for m in covariance.matrices(k):
            rule = "apq,abqs,brs->abpr" if V[m.name].ndim == 4 else "apq,aqs,ars->apr"
            mixed[m.name] = jnp.einsum(
                rule, G[m.sets[0]], V[m.name], G[m.sets[1]], precision=_EXACT
            )
        return mixed

    def _untied(self, A: dict[str, Array], V: dict[str, Array]) -> dict[str, Array]:
        def inner(a: Array, b: Array) -> Array:
            if self.causal:
                return (a * b).cumsum(-1).cumsum(-2)
            return (a * b).sum(-1, keepdims=True).sum(-2, keepdims=True)

        mixed = {name: A[name] * inner(A[name], V[name]) for name in A if name != "ntk"}
        if "ntk" in A:
            a, v = A["nngp"], V["nngp"]
            through_keys = a * (inner(A["ntk"], v) + inner(a, V["ntk"]))
            mixed["ntk"] = (4 * a + A["ntk"]) * inner(a, v) + through_keys
        return {name: (self.W_query_std * self.W_key_std) ** 2 * m for name, m in mixed.items()}


def _root(matrix: Array, who: str) -> Array:
    """The Cholesky factor. A slow decay is singular to within rounding, and gets that much more."""
    rounding = len(matrix) * jnp.finfo(matrix.dtype).eps * jnp.abs(matrix).sum(0).max()
    is_definite = jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(matrix))).all()
    jitter = jnp.where(is_definite, 0, rounding + jnp.finfo(matrix.dtype).tiny)
    root = jnp.linalg.cholesky(matrix + jitter * jnp.eye(len(matrix), dtype=matrix.dtype))
    if not isinstance(root, jax.core.Tracer) and not jnp.isfinite(root).all():
        raise ValueError(
            f"The `pos_emb_decay_fn` of {who} gives a matrix that is not positive semi-definite, "
            "so no embeddings have it as their covariance. Use one such as `jnp.exp(-d)`."
        )
    return root


def _sides_first(lead: int, count: int) -> list[int]:
    return [*range(lead), *(lead + 2 * i + side for side in (0, 1) for i in range(count))]


def _by_side(matrix: Array, count: int) -> Array:
    """Turns (..., H, H, W, W) into (..., H W, H W)."""
    lead = matrix.ndim - 2 * count
    sides = (math.prod(matrix.shape[lead + side :: 2]) for side in (0, 1))
    return matrix.transpose(_sides_first(lead, count)).reshape(*matrix.shape[:lead], *sides)


def _in_pairs(matrix: Array, shape: Shape, count: int) -> Array:
    """Undoes `_by_side` for a matrix that had this shape."""
    order = _sides_first(len(shape) - 2 * count, count)
    return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
