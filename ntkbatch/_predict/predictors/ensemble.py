"""`gradient_descent_mse_ensemble`: predictions that compute their own kernels."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import compat
from ntkbatch._core import get as getting
from ntkbatch._core.arrays import is_traced
from ntkbatch._core.types import AnyArray, Scalar, Shape
from ntkbatch._engine.batch import tiler_of
from ntkbatch._predict import attempts, ridge, room
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.kernels import kernel_argument
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.source import Name, Source
from ntkbatch._predict.kernels.unpaired import Unpaired
from ntkbatch._predict.linalg import factor
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.outputs import Outputs
from ntkbatch._predict.predictors import descent, inference, moments
from ntkbatch._predict.predictors.moments import Gaussian
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.tracing.in_turn import ALL
from ntkbatch._predict.training import Clock, Decomposition, Training
from ntkbatch.typing import Axes

_KERNELS = ("nngp", "ntk")
_ENTRY_BYTES = 48
"""For each entry of the weights and the results, while they are computed."""

_ByName: TypeAlias = Mapping[str, Array | Gaussian]


def gradient_descent_mse_ensemble(
    kernel_fn: Callable[..., object],
    x_train: object,
    y_train: object,
    learning_rate: Scalar = 1.0,
    diag_reg: Scalar = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
    **kernel_fn_train_train_kwargs: object,
) -> Callable[..., Any]:
    """The distribution of infinitely wide networks trained on half the mean squared error.

    Kernels are computed in tiles when they are first needed, and those of the training set are
    kept. The mean never holds the kernel between the test and training sets.

    Args:
        kernel_fn: `kernel_fn(x1, x2, get, **keywords)`, batched or not.
        x_train: The training inputs.
        y_train: The labels.
        learning_rate: The step size. Time is counted in steps.
        diag_reg: The ridge that is added to the kernel's diagonal.
        diag_reg_absolute_scale: If false, `diag_reg` is in units of the diagonal's mean.
        trace_axes: The axes of the labels that the kernels lack.
        **kernel_fn_train_train_kwargs: Keywords for `kernel_fn`.

    Returns:
        `predict_fn(t=None, x_test=None, get=None, compute_cov=False, **keywords)`. It gives the
        mean, or a `Gaussian`, at the times `t`, whose axes come first; None is infinity. `get` is
        "ntk" (all layers train), "nngp" (only the last), a tuple, or None for both. Without
        `x_test` it predicts on the training set. `keywords` are the test set's own, such as
        `pattern`.

    Example:
        >>> kernel_fn = stax.serial(stax.Dense(512, 1.5, 0.5), stax.Relu(), stax.Dense(1)).kernel_fn
        >>> x, y = np.eye(3), np.ones((3, 2))
        >>> predict_fn = nb.predict.gradient_descent_mse_ensemble(kernel_fn, x, y)
        >>> mean, covariance = predict_fn(10.0, np.ones((4, 3)), "ntk", compute_cov=True)
        >>> mean.shape, covariance.shape
        ((4, 2), (4, 4))
    """
    tiler = tiler_of(kernel_fn)
    if not kernel_argument.takes_get(tiler.function):
        raise TypeError(
            "The ensemble calls `kernel_fn(x1, x2, get)`, but the third argument of this "
            "`kernel_fn` is missing, or is not a kernel's name. For a function `f` of one kernel, "
            'pass `lambda x1, x2, get: f(x1, x2)` and predict with get="nngp", or use '
            "`ntkbatch.predict.fit(f, x, y, None)`."
        )
    training = Training(y_train, trace_axes, Ridge.checked(diag_reg, diag_reg_absolute_scale))
    count = (*training.outputs.rows, 0)[0]
    source = Source.checked(tiler, x_train, kernel_fn_train_train_kwargs, "x_train", count)
    traces_examples = 0 in training.outputs.traced and training.outputs.shape[0] == source.count
    if traces_examples and source.network is None:
        source = Unpaired.of(source)
    elif training.outputs.rows[:1] != (source.count,):
        raise ValueError(
            f"`y_train` has shape {training.outputs.shape}, but `x_train` has {source.count} "
            "examples. Give one label for each, along an axis that is not in `trace_axes`."
        )
    return Ensemble(source, training, descent.checked_rate(learning_rate))


class _Request(NamedTuple):
    """A call, but for its arrays."""

    names: tuple[str, ...]
    compute_cov: bool
    time_shape: Shape
    is_end: bool

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(n for n in _KERNELS if n in self.names or (self.compute_cov and n == "nngp"))

    def clock(self, times: Array) -> Clock:
        return Clock(times, self.time_shape, self.is_end)


class _Trained(NamedTuple):
    """The training set's kernels by name, and the decompositions of those that train."""

    clock: Clock
    kernels: dict[str, Precise]
    decomposed: dict[str, Decomposition | None]


class Ensemble:
    __name__ = "predict_fn"

    def __init__(self, source: Source, training: Training, learning_rate: Scalar) -> None:
        self._source, self._training, self._learning_rate = source, training, learning_rate
        self._kernels: dict[str, Precise] = {}

    def __getstate__(self) -> dict[str, object]:
        """The arguments of `gradient_descent_mse_ensemble`."""
        source = self._source
        given = {"kernel_fn": source.kernel_fn, "x_train": source.train.x}
        rate = {"learning_rate": self._learning_rate}
        return source.train_keywords | given | rate | self._training.arguments()

    def __call__(
        self,
        t: object = None,
        x_test: object = None,
        get: getting.Get = None,
        compute_cov: bool = False,
        **kernel_fn_test_test_kwargs: object,
    ) -> inference.Predictions:
        try:
            get = getting.canonical(_KERNELS if get is None else get, _KERNELS)
        except KeyError as error:
            raise NotImplementedError(error.args[0]) from None
        names, clock = getting.names_in(get), self._training.clock(t, self._learning_rate)
        if x_test is None and t is None:
            labels = inference.at_the_labels(self._training, compute_cov)
            return inference.gathered(get, [labels] * len(names))
        test = None
        if x_test is not None:
            test = self._source.test(x_test, kernel_fn_test_test_kwargs, "x_test")
        request = _Request(names, bool(compute_cov), clock.shape, clock.is_end)
        if self._is_traced(request):
            predictions = self._in_turn(request, clock, test)
        else:
            trained = self._trained(request, clock, self._can_widen(request, clock))
            predictions = self._predicted(request, trained, test)
        return inference.gathered(get, [predictions[name] for name in names])

    def _is_traced(self, request: _Request) -> bool:
        """A user's function may close over traced values."""
        is_known = self._source.is_closed or self._kernels.keys() >= set(request.needed)
        return self._training.is_traced_with(self._source) or (compat.is_tracing() and not is_known)

    def _in_turn(self, request: _Request, clock: Clock, test: ExampleSet | None) -> _ByName:
        if self._source.out is not None:
            self._train_kernels(request.needed, clock)
        source, training = self._source, self._training
        return attempts.solve(
            Task(_attempt, (request, training.outputs)),
            (source, self._kernels, training.regularizer, training.y, clock.times, test),
            (1, 1, 1, training.label_width(source.options.memory_limit), ALL, ALL),
            widens=self._can_widen(request, clock),
            is_closed=source.takes_operands(test),
        )

    def _can_widen(self, request: _Request, clock: Clock) -> bool:
        peak = self._training.peak_bytes(clock, 8)
        has_room = room.has_room(len(request.needed) * peak)
        return self._source.can_widen and has_room and self._limit_allows(request, clock, peak)

    def _limit_allows(self, request: _Request, clock: Clock, peak: int) -> bool:
        """Decompositions of `peak` bytes each. A limit that the least would pass is for tiles."""
        training, itemsize, count = self._training, self._source.itemsize, len(request.names)
        rest = (len(request.needed) - count) * training.outputs.side**2 * itemsize
        least, limit = training.peak_bytes(clock, itemsize), self._source.options.memory_limit
        return limit is None or not count * least + rest <= limit < count * peak + rest

    def _trained(self, request: _Request, clock: Clock, widens: bool) -> _Trained:
        kernels = self._train_kernels(request.needed, clock)
        source, training = self._source, self._training
        peak = factor.peak_bytes(training.outputs.side, source.itemsize, lean=False)
        options = clock, not widens, not self._limit_allows(request, clock, peak)
        decomposed = {n: training.decomposed(n, kernels[n], *options) for n in request.names}
        if any(each is None for each in decomposed.values()):
            logging.getLogger("ntkbatch").info(precision.widening_note())
            del kernels, decomposed
            self._source, self._kernels = source.replace(wide=True), {}
            training.forget()
            return self._trained(request, clock, widens=False)
        return _Trained(clock, kernels, decomposed)

    def _predicted(self, request: _Request, trained: _Trained, test: ExampleSet | None) -> _ByName:
        """`vmap` over times or test sets takes a few at once."""
        source, training, (clock, *solved) = self._source, self._training, trained
        side, columns = training.y.shape
        points = side if test is None else test.size(source.axis) * side // source.count
        entries = (side + points) * (columns + points * request.compute_cov) * len(clock.times)
        width = attempts.width(_ENTRY_BYTES * entries, source.options.memory_limit)
        return attempts.use(
            Task(_predictions, (request, training.outputs)),
            (source, training.regularizer, training.y, solved, clock.times, test),
            (1, 1, ALL, ALL, width, width),
            source.takes_operands(test),
        )

    def _train_kernels(self, names: tuple[str, ...], clock: Clock) -> dict[str, Precise]:
        source, kernels = self._source, dict(self._kernels)
        if missing := tuple(name for name in names if name not in kernels):
            self._training.require_room(clock, source.itemsize * len(missing))
            with reports.now_if_known(source) if source.is_closed else contextlib.nullcontext():
                new = source.run(lambda: jax.tree.map(Double, source.train_kernels(missing)))
                for name in missing:
                    kernels[name] = self._training.square(new[name], "kernel_fn(x_train, None)")
            if not is_traced(kernels):
                # A store holds the result of one call.
                self._source = source.replace(out=None).watched(missing[0])
                self._kernels = dict(kernels)
        return {name: kernels[name] for name in names}

    def _on_train(self, name: str, trained: _Trained, compute_cov: bool) -> Array | Gaussian:
        clock, spectrum, outputs = trained.clock, trained.decomposed[name], self._training.outputs
        start = outputs.matrix(jnp.zeros(()))
        mean = outputs.array(moments.train_mean(spectrum, clock.times, self._training.y, start))
        if not compute_cov:
            return clock.shaped(mean)
        self._require_room(outputs.side, clock)
        nngp = trained.kernels["nngp"] if name == "ntk" else None
        covariance = moments.train_covariance(spectrum, clock.times, trained.kernels[name], nngp)
        return Gaussian(clock.shaped(mean), clock.shaped(outputs.covariance(covariance)))

    def _means(self, trained: _Trained, test: ExampleSet) -> Sequence[Array]:
        source, outputs, (clock, _, decomposed) = self._source, self._training.outputs, trained
        weights = [moments.weights(d, clock.times, self._training.y) for d in decomposed.values()]

        def multiply(weights: list[Array]) -> dict[Name, AnyArray]:
            v = jnp.stack(weights, 1)
            return source.products(tuple(decomposed), test, v.reshape(*outputs.rows, *v.shape[1:]))

        products, means = source.run(multiply, weights), []
        for index, name in enumerate(decomposed):
            rows, (_, count, columns) = products[name].shape[:-3], products[name].shape[-3:]
            tested = outputs.with_rows(rows)
            mean = products[name][..., index, :, :].reshape(tested.side, count, columns)
            reports.require_finite(mean, "The prediction", ridge.FINITE_KERNEL)
            means.append(clock.shaped(tested.array(jnp.moveaxis(mean, 1, 0))))
        return means

    def _gaussians(self, trained: _Trained, test: ExampleSet) -> Sequence[Gaussian]:
        source, training, (clock, kernels, decomposed) = self._source, self._training, trained
        self._require_room(test.size(source.axis) * training.outputs.side // source.count, clock)

        def test_kernels() -> tuple[dict[Name, Precise], dict[Name, Precise]]:
            across = source.kernels(tuple(kernels), test, source.train)
            return jax.tree.map(Double, (across, source.kernels(("nngp",), test, None)))

        (across, within), cross, gaussians = source.run(test_kernels), {}, []
        for name in kernels:
            cross[name], outputs = training.cross(across.pop(name), "kernel_fn(x_test, x_train)")
        prior = inference.test_matrix(within["nngp"], outputs, "kernel_fn(x_test, None)")
        for name, kernel in decomposed.items():
            nngp = (kernels["nngp"], cross["nngp"]) if name == "ntk" else None
            mean = moments.test_mean(kernel, clock.times, training.y, cross[name])
            covariance = moments.test_covariance(
                kernel, clock.times, kernels[name], cross[name], prior, nngp
            )
            gaussian = Gaussian(outputs.array(mean), outputs.covariance(covariance))
            gaussians.append(jax.tree.map(clock.shaped, gaussian))
        return gaussians

    def _require_room(self, side: int, clock: Clock) -> None:
        count, train = len(clock.times), self._training.outputs.side
        room.require_room(
            8 * ((2 * count + 2) * side**2 + 5 * side * train + train**2),
            f"The covariance of {side:,} outputs",
            "Ask for fewer points or times at once. For variances alone, use `variance` of "
            "`ntkbatch.predict.fit`.",
        )


def _attempt(
    request: _Request,
    outputs: Outputs,
    wide: bool,
    repair: bool,
    source: Source,
    kernels: dict[str, Precise],
    regularizer: Ridge,
    y: Precise,
    times: Array,
    test: ExampleSet | None,
) -> _ByName:
    attempts.require_valid(regularizer, y)
    training = Training.of(outputs, y, regularizer)
    ensemble = Ensemble(source.replace(wide=True) if wide else source, training, 1.0)
    ensemble._kernels = {} if wide else kernels
    trained = ensemble._trained(request, request.clock(times), widens=not repair)
    return ensemble._predicted(request, trained, test)


def _predictions(
    request: _Request,
    outputs: Outputs,
    source: Source,
    regularizer: Ridge,
    y: Precise,
    solved: list[Any],
    times: Array,
    test: ExampleSet | None,
) -> _ByName:
    ensemble = Ensemble(source, Training.of(outputs, y, regularizer), 1.0)
    trained = _Trained(request.clock(times), *solved)
    if test is None:
        return {n: ensemble._on_train(n, trained, request.compute_cov) for n in request.names}
    predict = ensemble._gaussians if request.compute_cov else ensemble._means
    return dict(zip(trained.decomposed, predict(trained, test), strict=True))
