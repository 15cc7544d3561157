"""A kernel that is traced over the examples, and so has no rows or columns to cut into tiles."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core.types import AnyArray
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.kernel_result import field
from ntkbatch._predict.kernels.source import Name, Source
from ntkbatch._predict.outputs import kernel_matrix


class Unpaired(Source):
    """Calls its function on whole sets. An empirical kernel with 0 in `trace_axes` needs that."""

    @classmethod
    def of(cls, source: Source) -> Self:
        twin = object.__new__(cls)
        twin._set(**vars(source))
        return twin

    def kernels(
        self,
        names: tuple[Name, ...],
        first: ExampleSet,
        second: ExampleSet | None,
        on_host: bool = False,
    ) -> dict[Name, AnyArray]:
        args, keywords = self._arguments(names, first, second)
        with self._full_products():
            result = self.tiler.function(*args, **keywords)
        who = "kernel_fn(x1, x2, get)"
        return {name: jnp.asarray(field(result, str(name), who)) for name in names}

    def products(
        self, names: tuple[Name, ...], first: ExampleSet | None, v: Array
    ) -> dict[Name, AnyArray]:
        def times(kernel: Array) -> Array:
            matrix = kernel_matrix(kernel)
            columns = v.reshape(matrix.shape[1], -1)
            product = jnp.matmul(matrix, columns, precision=lax.Precision.HIGHEST)
            return product.reshape(*kernel.shape[::2], *v.shape[kernel.ndim // 2 :])

        sets = (self.train, None) if first is None else (first, self.train)
        return {name: times(jnp.asarray(k)) for name, k in self.kernels(names, *sets).items()}
