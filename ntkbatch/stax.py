"""Layers. Each is a pytree, and unpacks to `(init_fn, apply_fn, kernel_fn)`."""

from ntkbatch._layers.activations.elementwise import Elementwise, ElementwiseNumerical
from ntkbatch._layers.activations.elu import Elu
from ntkbatch._layers.activations.exponentials import Cos, Exp, Gabor, Gaussian, Rbf, Sin
from ntkbatch._layers.activations.logistic import Silu, Softplus, Tanh
from ntkbatch._layers.activations.powers import (
    ExpNormalized,
    Hermite,
    Monomial,
    Polynomial,
    RectifiedMonomial,
    Sign,
)
from ntkbatch._layers.activations.rectifiers import ABRelu, Abs, LeakyRelu, Relu
from ntkbatch._layers.activations.sigmoids import Erf, Gelu, Sigmoid_like
from ntkbatch._layers.affine import Conv, Dense
from ntkbatch._layers.attention import AttentionMechanism, GlobalSelfAttention, PositionalEmbedding
from ntkbatch._layers.branching import FanOut, Identity
from ntkbatch._layers.combinators import parallel, serial
from ntkbatch._layers.convolutions import ConvLocal, ConvTranspose
from ntkbatch._layers.custom import layer, requires, supports_masking
from ntkbatch._layers.graphs import Aggregate, AggregateImplementation
from ntkbatch._layers.linear import DotGeneral, ImageResize, Index, Slice
from ntkbatch._layers.merging import FanInConcat, FanInProd, FanInSum
from ntkbatch._layers.pooling import AvgPool, Flatten, GlobalAvgPool, GlobalSumPool, SumPool
from ntkbatch._layers.recurrent import RNN
from ntkbatch._layers.regularizers import Dropout, LayerNorm
from ntkbatch._layers.repetition import repeat
from ntkbatch._network.masks import MaskedArray, unmask_fn
from ntkbatch._network.requirements import Bool, Diagonal
from ntkbatch._network.windows import Padding

__all__ = [
    "RNN",
    "ABRelu",
    "Abs",
    "Aggregate",
    "AggregateImplementation",
    "AttentionMechanism",
    "AvgPool",
    "Bool",
    "Conv",
    "ConvLocal",
    "ConvTranspose",
    "Cos",
    "Dense",
    "Diagonal",
    "DotGeneral",
    "Dropout",
    "Elementwise",
    "ElementwiseNumerical",
    "Elu",
    "Erf",
    "Exp",
    "ExpNormalized",
    "FanInConcat",
    "FanInProd",
    "FanInSum",
    "FanOut",
    "Flatten",
    "Gabor",
    "Gaussian",
    "Gelu",
    "GlobalAvgPool",
    "GlobalSelfAttention",
    "GlobalSumPool",
    "Hermite",
    "Identity",
    "ImageResize",
    "Index",
    "LayerNorm",
    "LeakyRelu",
    "MaskedArray",
    "Monomial",
    "Padding",
    "Polynomial",
    "PositionalEmbedding",
    "Rbf",
    "RectifiedMonomial",
    "Relu",
    "Sigmoid_like",
    "Sign",
    "Silu",
    "Sin",
    "Slice",
    "Softplus",
    "SumPool",
    "Tanh",
    "layer",
    "parallel",
    "repeat",
    "requires",
    "serial",
    "supports_masking",
    "unmask_fn",
]
