"""Each mistake gets an error that names its cause and a fix that works."""

import jax
import numpy as np
import pytest
from support.networks import residual

from ntkbatch import stax as s

X = np.ones((2, 4, 3, 2))
D, POOL = s.Dense(1), s.GlobalAvgPool()


def run(*layers, **options):
    return s.serial(*layers).kernel_fn(X, **options)


def summed(*branches, merge=s.FanInSum):
    return run(D, s.FanOut(2), s.parallel(*branches), merge())


def attention(**options):
    return s.GlobalSelfAttention(1, 1, 1, 1, **options)


KEY, A = np.zeros(2, np.uint32), np.ones((2, 4, 3, 4, 3))
RELU, SKIP = s.serial(D, s.Relu()), s.Identity()
PARTLY_HIDDEN = np.arange(48.0).reshape(X.shape)
OVER_EXAMPLES = s.DotGeneral(rhs=np.ones(2), dimension_numbers=(((0,), (0,)), ((), ())))
OVER_CHANNELS = s.DotGeneral(rhs=np.ones(2), dimension_numbers=(((3,), (0,)), ((), ())))


MISTAKES = [
    (
        lambda: run(D, s.Flatten(), s.Relu()),
        ValueError,
        r"Relu at serial\[2\].*Flatten.*Put a",
        lambda: run(D, s.Flatten(), D, s.Relu()),
    ),
    (
        lambda: run(s.serial(s.Erf())),
        ValueError,
        r"serial\[0\]\.serial\[0\].*follows the input",
        lambda: run(s.serial(D, s.Erf())),
    ),
    (
        lambda: summed(RELU, s.Relu()),
        NotImplementedError,
        r"input 1 follows Relu.*parallel\[1\]",
        lambda: summed(s.serial(RELU, D), s.Relu()),
    ),
    (
        lambda: summed(SKIP, s.Relu()),
        NotImplementedError,
        r"both come from Dense at serial\[0\]",
        lambda: summed(D, s.Relu()),
    ),
    (
        lambda: run(s.FanOut(2), s.parallel(SKIP, D), s.FanInSum()),
        ValueError,
        "agree in shape",
        lambda: run(s.FanOut(2), s.parallel(SKIP, s.Dense(2)), s.FanInSum()),
    ),
    (
        lambda: run(RELU, residual(s, D), s.Relu()),
        ValueError,
        "follows FanInSum.*not Gaussian",
        lambda: run(RELU, residual(s, D), D, s.Relu()),
    ),
    (
        lambda: summed(SKIP, s.Relu(), merge=s.FanInProd),
        NotImplementedError,
        "FanInProd.*cross",
        lambda: summed(D, s.Relu(), merge=s.FanInProd),
    ),
    (
        lambda: run(s.FanOut(2), s.FanInProd()),
        NotImplementedError,
        "differ in variance",
        lambda: run(s.FanOut(2), s.parallel(SKIP, s.Dense(2)), s.FanInProd()),
    ),
    (
        lambda: run(s.FanOut(2), s.FanInConcat(1)),
        NotImplementedError,
        "but the channels",
        lambda: run(s.FanOut(2), s.parallel(D, D), s.FanInConcat(1)),
    ),
    (
        lambda: run(D, s.FanOut(2), s.FanInConcat(0)),
        NotImplementedError,
        "FanInConcat.*cross",
        lambda: summed(SKIP, D, merge=lambda: s.FanInConcat(0)),
    ),
    (
        lambda: run(D, s.repeat(s.Relu(), 2)),
        ValueError,
        r"Relu at serial\[1\]\.repeat needs",
        lambda: run(D, s.repeat(RELU, 2)),
    ),
    (
        lambda: s.repeat(D, 2).init_fn(KEY, X.shape),
        ValueError,
        "keeps its input's shape",
        lambda: s.serial(D, s.repeat(D, 2)).init_fn(KEY, X.shape),
    ),
    (
        lambda: run(RELU, s.DotGeneral(rhs=2.0), s.LayerNorm()),
        NotImplementedError,
        "LayerNorm.*needs the mean",
        lambda: run(RELU, s.DotGeneral(rhs=2.0), D, s.LayerNorm()),
    ),
    (
        lambda: run(D, s.LayerNorm(1)),
        ValueError,
        "Add 3 to `axis`",
        lambda: run(D, s.LayerNorm((1, 3))),
    ),
    (
        lambda: run(D, s.Dropout(0.5), s.Relu()),
        ValueError,
        "follows Dropout",
        lambda: run(D, s.Dropout(0.5), D, s.Relu()),
    ),
    (lambda: s.Dropout(0.0), ValueError, "probability of keeping", lambda: s.Dropout(1.0)),
    (lambda: s.Dropout(0.5, "eval"), ValueError, "not a mode", lambda: s.Dropout(0.5, "test")),
    (
        lambda: s.Dropout(0.5).apply_fn((), X),
        ValueError,
        "rng=key",
        lambda: s.Dropout(0.5).apply_fn((), X, rng=KEY),
    ),
    (
        lambda: run(s.Aggregate(), pattern=A),
        ValueError,
        "graphs of both sets",
        lambda: run(s.Aggregate(), pattern=(A, A)),
    ),
    (
        lambda: run(s.Aggregate(), pattern=(A, None)),
        NotImplementedError,
        "only one",
        lambda: run(s.Aggregate(), pattern=(A, A)),
    ),
    (
        lambda: run(s.Aggregate(1), pattern=(A, A)),
        ValueError,
        r"shape \(2, 4, 4\)",
        lambda: run(s.Aggregate(1), pattern=(A[:, :, 0, :, 0],) * 2),
    ),
    (lambda: run(s.Aggregate(3)), ValueError, "spatial axes are", lambda: run(s.Aggregate(2))),
    (
        lambda: run(OVER_CHANNELS),
        ValueError,
        "has the channel axis",
        lambda: run(s.DotGeneral(rhs=np.ones(2))),
    ),
    (lambda: run(OVER_EXAMPLES, D), ValueError, "the last layer", lambda: run(D, OVER_EXAMPLES)),
    (
        lambda: run(OVER_EXAMPLES, diagonal_batch=True),
        ValueError,
        "diagonal_batch=False",
        lambda: run(OVER_EXAMPLES, diagonal_batch=False),
    ),
    (
        lambda: run(s.Index(s.Slice[..., :1])),
        NotImplementedError,
        "indexes the channel axis",
        lambda: run(s.Index(s.Slice[..., :])),
    ),
    (
        lambda: run(s.Index(0)),
        NotImplementedError,
        "remove the batch axis",
        lambda: run(s.Index(s.Slice[0:1])),
    ),
    (
        lambda: run(s.Index(s.Slice[:, 9])),
        IndexError,
        "cannot index",
        lambda: run(s.Index(s.Slice[:, 3])),
    ),
    (
        lambda: s.Index(s.Slice[1:]).init_fn(KEY, (-1, 2)),
        ValueError,
        "size is not given",
        lambda: s.Index(s.Slice[1:]).init_fn(KEY, (5, 2)),
    ),
    (
        lambda: run(s.ImageResize((-1, 2, 2, 1), "linear")),
        ValueError,
        "resizes the channel",
        lambda: run(s.ImageResize((-1, 2, 2, -1), "linear")),
    ),
    (
        lambda: run(attention(linear_scaling=False)),
        NotImplementedError,
        "no known kernel",
        lambda: run(attention(linear_scaling=False, attention_mechanism="IDENTITY")),
    ),
    (
        lambda: run(attention(pos_emb_type="SUM", n_chan_pos_emb=5)),
        ValueError,
        "'CONCAT'",
        lambda: run(attention(pos_emb_type="CONCAT", n_chan_pos_emb=5)),
    ),
    (
        lambda: attention(attention_mechanism="relu"),
        ValueError,
        "Did you mean 'RELU'",
        lambda: attention(attention_mechanism="RELU"),
    ),
    (
        lambda: POOL.kernel_fn(PARTLY_HIDDEN, mask_constant=0),
        NotImplementedError,
        "some channels",
        lambda: s.serial(D, POOL).kernel_fn(PARTLY_HIDDEN, mask_constant=0),
    ),
    (
        lambda: run(D, mask_constant=X),
        TypeError,
        "the one number",
        lambda: run(D, mask_constant=np.nan),
    ),
    (
        lambda: run(D, s.Flatten(), x2=X[:, :2]),
        ValueError,
        "Flatten.*different spatial sizes",
        lambda: run(D, POOL, s.Flatten(), x2=X[:, :2]),
    ),
    (
        lambda: summed(s.Identity(), s.Identity()),
        NotImplementedError,
        "uncorrelated",
        lambda: summed(s.Identity(), D),
    ),
    (lambda: summed(D, s.Dense(2)), ValueError, "agree in shape1", lambda: summed(D, s.Dense(1))),
    (
        lambda: summed(D, D, D),
        ValueError,
        r"FanOut\(3\)",
        lambda: run(D, s.FanOut(3), s.parallel(D, D, D), s.FanInSum()),
    ),
    (
        lambda: run(s.FanOut(2), D),
        TypeError,
        "takes one input",
        lambda: run(s.FanOut(2), s.parallel(D, D)),
    ),
    (lambda: run(D, s.FanInSum()), TypeError, "needs a list", lambda: summed(D, D)),
    (
        lambda: run(D, s.Dense(1, channel_axis=1)),
        ValueError,
        "channel_axis=1.*channel_axis=3",
        lambda: run(D, s.Dense(1, channel_axis=3)),
    ),
    (
        lambda: run(s.Dense(1, channel_axis=0)),
        ValueError,
        "not two axes",
        lambda: run(s.Dense(1, channel_axis=1)),
    ),
    (
        lambda: run(s.Conv(1, (5, 1))),
        ValueError,
        "doesn't fit",
        lambda: run(s.Conv(1, (5, 1), padding="SAME")),
    ),
    (
        lambda: run(s.Conv(1, (3,))),
        ValueError,
        "one entry for each",
        lambda: run(s.Conv(1, (3, 3))),
    ),
    (
        lambda: run(D, POOL, diagonal_spatial=True),
        ValueError,
        "diagonal_spatial=False",
        lambda: run(D, POOL, diagonal_spatial=False),
    ),
    (
        lambda: run(D, x2=X[..., :1]),
        ValueError,
        "different feature shapes",
        lambda: run(D, x2=np.pad(X[..., :1], [(0, 0)] * 3 + [(0, 1)])),
    ),
    (lambda: run(D, x2=(X,)), TypeError, "nested alike", lambda: run(D, x2=X)),
    (lambda: run(D, x2="ntk"), TypeError, "comes third", lambda: D.kernel_fn(X, None, "ntk")),
    (
        lambda: run(D, x2=X * 1j),
        TypeError,
        "complex",
        lambda: D.kernel_fn(np.concatenate([(X * 1j).real, (X * 1j).imag], -1)),
    ),
    (
        lambda: run(D, x2=np.ones(3)),
        ValueError,
        r"x2\[:, None\]",
        lambda: D.kernel_fn(np.ones(3)[:, None]),
    ),
    (lambda: run(D, get="nkt"), KeyError, "Did you mean 'ntk'", lambda: run(D, get="ntk")),
    (lambda: run(D, get=()), ValueError, "empty", lambda: run(D, get=None)),
    (lambda: run(D, get=("ntk", "NTK")), ValueError, "twice", lambda: run(D, get=("ntk",))),
    (
        lambda: run(D, diagonal_spacial=True),
        TypeError,
        "Did you mean 'diagonal_spatial'",
        lambda: run(D, diagonal_spatial=True),
    ),
    (
        lambda: run(D, backend="natve"),
        ValueError,
        "Did you mean 'native'",
        lambda: run(D, POOL, backend="native"),
    ),
    (
        lambda: run(D, backend="xla"),
        ValueError,
        "cannot serve.*spatial axes",
        lambda: run(D, s.Flatten(), backend="xla"),
    ),
    (
        lambda: D.apply_fn((), X, mask=0.0),
        TypeError,
        "no keyword 'mask'",
        lambda: D.apply_fn(D.init_fn(KEY, X.shape)[1], X, mask_constant=0.0),
    ),
    (
        lambda: s.serial(D, D).apply_fn([()], X),
        ValueError,
        "an entry for each",
        lambda: s.serial(D, D).apply_fn(s.serial(D, D).init_fn(KEY, X.shape)[1], X),
    ),
    (lambda: s.Dense(1, w_std=2), TypeError, "Did you mean 'W_std'", lambda: s.Dense(1, W_std=2)),
    (
        lambda: s.Dense(1, np.ones(2)),
        ValueError,
        "jax.vmap",
        lambda: jax.vmap(lambda w: s.Dense(1, w))(np.ones(2)),
    ),
    (lambda: s.Dense(1.5), TypeError, "integer", lambda: s.Dense(2)),
    (
        lambda: s.Dense(1, parameterization="std"),
        ValueError,
        "standard",
        lambda: s.Dense(1, parameterization="standard"),
    ),
    (
        lambda: s.Conv(1, (3, 3), padding="same"),
        ValueError,
        "Did you mean 'SAME'",
        lambda: s.Conv(1, (3, 3), padding="SAME"),
    ),
    (
        lambda: s.Conv(1, (3,), dimension_numbers=("NHWC", "HWIO", "NHWC")),
        ValueError,
        "1 axes",
        lambda: s.Conv(1, (3,), dimension_numbers=("NHC", "HIO", "NHC")),
    ),
    (lambda: s.serial([D, D]), TypeError, "Unpack", lambda: s.serial(*[D, D])),
    (lambda: s.serial(D, s.Relu), TypeError, r"Relu\(\.\.\.\)", lambda: s.serial(D, s.Relu())),
    (
        lambda: s.serial((print, print)),
        TypeError,
        "must be a layer",
        lambda: s.serial((print, print, print)),
    ),
]


@pytest.mark.parametrize(
    ("mistake", "error", "message", "remedy"), MISTAKES, ids=[m[2] for m in MISTAKES]
)
def test_mistake_and_remedy(mistake, error, message, remedy):
    with pytest.raises(error, match=message):
        mistake()
    jax.eval_shape(lambda: jax.tree.leaves(remedy()))  # Every check runs, and nothing is compiled.
