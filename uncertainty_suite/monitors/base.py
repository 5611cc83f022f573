"""What all monitors share: parameters, fitting, thresholds, and one pass for many of them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, ClassVar, Self

import numpy as np

from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.core.conventions import CURRENT
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Columns, Fitted, columns_of
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.data import Source
from uncertainty_suite.features import Activations, NotApplicable
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.extractor import Extractor
from uncertainty_suite.features.signals import Signal
from uncertainty_suite.monitors import program
from uncertainty_suite.monitors.bounds import Bounds
from uncertainty_suite.monitors.formula import Prepared
from uncertainty_suite.monitors.numerics import NARROW
from uncertainty_suite.monitors.parameters import Parameter, number, tunable
from uncertainty_suite.monitors.threads import one_blas_thread
from uncertainty_suite.monitors.thresholds import (
    clear_of_ties,
    most_accurate_threshold,
    threshold_at,
)
from uncertainty_suite.quantifiers.arrays import Array, namespace

_CLASS_SCORES = ("logits", "probs", "log_probs")


class Monitor(Fitted, ABC):
    """Scores the inputs of a trained model. Higher is more suspicious.

    A subclass lists the signals that it `reads`, and `score` receives them in that order as NumPy
    arrays with one row an input. If it needs training data, `learn` receives those in
    `learns_from` (by default the same) and keeps what it finds in attributes whose names end in an
    underscore. Those are saved: arrays, numbers, strings, and lists and dicts of them.

    A `score` that asks for the `quantifiers.arrays.namespace` of its arrays runs inside the model's
    program if it can. There it gets tensors in single precision, also for what was learned.

    Wherever a method takes `x`, that is any Keras input or a `features.Activations`.

    Args:
        model: A Keras model. It is never changed.
        from_logits: Whether linear outputs are logits, or else a regressor's values. None asks the
            model's loss, and then the targets that `fit` gets.
        handles_nan: Trust the model with NaN and infinity in its inputs.
        **parameters: Any of the subclass's parameters, and `threshold`.

    Attributes:
        from_logits_: What the loss or the targets said of linear outputs, if anything.
    """

    kind = "monitor"
    fit_call = "fit(x_train, y_train) and calibrate(x_val)"
    names: ClassVar[tuple[str, ...]] = ()
    fits_on_validation: ClassVar[bool] = False
    """Whether `fit` should get rows that the model was not trained on."""
    is_traceable: ClassVar[bool] = True
    """False keeps `score` on the host, with no attempt to run it on tensors."""
    selects: ClassVar[bool] = False
    """Whether `score` picks the largest of many values, which on a CPU NumPy does faster."""

    threshold: float | None = tunable(None, check=number())

    from_logits_: bool | None = None
    _prepared: Prepared | None = None

    def __init__(
        self,
        model: Any,
        *,
        from_logits: bool | None = None,
        handles_nan: bool = False,
        **parameters: Any,
    ) -> None:
        if from_logits not in (None, False, True) or handles_nan not in (False, True):
            raise TypeError(
                "Expected True or False for from_logits and handles_nan, got "
                f"{from_logits!r} and {handles_nan!r}."
            )
        self.model, self.handles_nan = model, handles_nan
        self._network = Extractor.of(model)
        self.data: Any = None
        self._values = {name: declared.default for name, declared in self._declared().items()}
        self._fitted = False
        self._train: Activations | None = None
        self.from_logits = from_logits
        self.set_parameters(parameters)

    @property
    def network(self) -> Extractor:
        """What reads the model's signals, in the way that this monitor was fitted with."""
        from_logits = self.from_logits_ if self.from_logits is None else self.from_logits
        wanted, own = (from_logits, self.handles_nan, self.conventions), self._network
        if wanted != (own.from_logits, own.handles_nan, own.conventions):
            self._network = Extractor.of(self.model, *wanted)
        return self._network

    @property
    def reads(self) -> Sequence[Signal]:
        """The signals that `score` receives."""
        return ("logits",)

    @property
    def learns_from(self) -> Sequence[Signal]:
        """The signals that `learn` receives."""
        return self.reads

    @abstractmethod
    def score(self, *signals: Any, **_: Any) -> Array:
        """One number a row. Arrays never hold rows with NaN or infinity."""

    def learn(self, *signals: Any, **_: Any) -> None:
        """Find what `score` needs in the training data."""

    @property
    def name(self) -> str:
        """The name that tables and messages use."""
        return (vars(type(self)).get("names") or (type(self).__name__,))[0]

    @property
    def needs_fit(self) -> bool:
        """Whether the monitor learns anything from training data."""
        return type(self).learn is not Monitor.learn

    @property
    def is_fitted(self) -> bool:
        """Whether the monitor can score. A change of parameters may undo a fit."""
        return self._fitted or not self.needs_fit

    @property
    def is_initialized(self) -> bool:
        """Another name for `is_fitted`."""
        return self.is_fitted

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return self.network.fingerprint(quick)

    def fit(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, steps: int | None = None
    ) -> Self:
        """Learn from in-distribution rows, usually the model's training data.

        `y` holds class indices, one-hot rows or a regressor's targets. Without it, the labels in
        `x` are used or else the model's own predictions. A second fit clears the threshold, which
        belonged to the first.
        """
        options = {"batch_size": batch_size, "steps": steps, "handles_nan": self.handles_nan}
        train = Activations.of(self.model, x, y, **options)
        draft = self._draft_for(train)
        draft._learn(train)
        vars(self).update(vars(draft))
        return self

    def calibrate(
        self,
        x: Any,
        false_alarm_rate: float = 0.05,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Self:
        """Set the threshold from normal rows that neither the model nor the monitor was fitted on.

        Fresh rows from the same distribution then raise alarms at most at `false_alarm_rate`, in
        expectation.
        """
        check_fraction("false_alarm_rate", false_alarm_rate)
        draft = copy.copy(self)
        with nullcontext() if self.needs_fit else draft.fitting():  # a threshold is all it learns
            draft.columns_ = self.columns_ or _columns_of(x)
            if not self.needs_fit:
                draft._fitted_for = None
                x = draft._decide_on(x, batch_size, steps)
            scores = draft.get_scores(x, batch_size=batch_size, steps=steps)
            draft.threshold = clear_of_ties(threshold_at(scores, false_alarm_rate), scores)
        vars(self).update(vars(draft))
        return self

    def get_scores(
        self, x: Any, *, batch_size: int | None = None, steps: int | None = None
    ) -> np.ndarray:
        """One float a row. A row that holds NaN or infinity, or overflows the model, scores +∞."""
        return score_all([self], x, batch_size=batch_size, steps=steps)[0]

    def evaluate(
        self, x: Any, *, batch_size: int | None = None, steps: int | None = None
    ) -> np.ndarray:
        """One boolean a row, True for an alarm: `score > threshold`."""
        self._require_threshold()
        return self.alarms(self.get_scores(x, batch_size=batch_size, steps=steps))

    def alarms(self, scores: Array) -> Array:
        """`scores > threshold`, for an array or a tensor.

        In single precision, a score within rounding of the threshold counts as equal to it. So
        ties raise no alarm there either.
        """
        threshold = self._require_threshold()
        is_double = namespace(scores) is np and scores.dtype == np.float64
        return scores > (threshold if is_double else threshold + 2e-7 * abs(threshold))

    def tracer(self, example: Any, raw: bool = False) -> program.Tracer:
        """The model and this monitor as one function of tensors, for a program or an export.

        Args:
            example: Some rows of inputs, as arrays.
            raw: Whether the function gets what `predict` gets. Otherwise, any work that `predict`
                does on the host is done already.

        Returns:
            A function from inputs free of NaN to `(outputs, padding, scores)`, of one pass.

        Raises:
            NotApplicable: If the formula does not run on tensors.
        """
        self.check_fitted()
        self.network.open(self.match_columns(example))
        self.check_ready()
        return program.tracer(self, raw)

    def rows_for_a_pass(self, source: Source) -> int:
        """A batch size for an opened source, which bounds the memory of the formula too."""
        self.network.open(source)
        return program.rows_for_a_pass([self.prepared().formula], source)

    def prepared(self) -> Prepared:
        """The formula and its numbers, as a program takes them."""
        if self._prepared is None or not self._prepared.is_current(self):
            self._prepared = Prepared(self)
        return self._prepared

    def get_optimal_threshold(self, labels: Any, x: Any) -> float:
        """The most accurate threshold for labels 0 (normal) and 1 (OOD). It is not set."""
        if np.ndim(labels) > 1 and np.shape(labels)[1:] != (1,):
            raise ValueError(
                f"Expected one label a row, got shape {np.shape(labels)}. "
                "The labels come first, then the inputs."
            )
        return most_accurate_threshold(labels, self.get_scores(x))

    def assume(self, from_logits: bool | None, handles_nan: bool) -> None:
        """Take over what is known of the model, where the monitor does not know it already."""
        self.handles_nan |= handles_nan
        if self.network.from_logits is None:
            self.from_logits = from_logits

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        told = {"from_logits": self.from_logits, "handles_nan": self.handles_nan}
        return {"model": self.model} | told | self.get_parameters()

    def get_parameters(self) -> dict[str, Any]:
        """All parameters, and the threshold, as JSON values."""
        return copy.deepcopy(self._values)

    def set_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """Change parameters, all or none, and fit again on the same data if one of them needs it.

        A change of the scores clears the threshold, unless a new one comes with it.
        """
        declared = self._declared()
        given = {}
        for name, value in parameters.items():
            parameter = lookup(parameter_name(name), declared, f"parameter of {self.name}")
            given[parameter.name] = parameter.checked(value)
        changed = {name for name, value in given.items() if value != self._values[name]}
        draft = copy.copy(self)
        draft._values |= {p.name: p.default for p in declared.values() if p.follows in changed}
        draft._values |= ({"threshold": None} if changed else {}) | given
        if any(declared[name].refit for name in changed):
            draft._fitted = False
            if self._train is not None and not self._train.obstacle(draft.learns_from):
                draft._learn(self._train)
        draft._settle()
        vars(self).update(vars(draft))
        return self

    def get_parameter_bounds(self, names: Iterable[str] | None = None) -> dict[str, Bounds]:
        """The search bounds of these parameters, or of those that are searched by default."""
        bounded = {name: p for name, p in self._declared().items() if p.bounds is not None}
        if names is None:
            names = [name for name, p in bounded.items() if p.searched]
        found: dict[str, Bounds] = {}
        for name in names:
            parameter = lookup(name, bounded, f"tunable parameter of {self.name}")
            bounds: Any = parameter.bounds
            if callable(bounds):
                self.check_ready()
                bounds = bounds(self)
            found[parameter.name] = bounds
        return found

    def check_ready(self, now: Fingerprint | None = None) -> None:
        super().check_ready(now)
        classes = getattr(self, "model_classes_", None)
        if classes and self.network.is_studied and classes != self.network.classes:
            was = f"a classifier of {classes} classes" if classes > 1 else "a regressor"
            raise ValueError(
                f"{self.name} was fitted on this model as {was}, but its loss no longer says so. "
                "Compile it with the loss that it had then, or call fit again."
            )

    def match_columns(self, x: Any) -> Any:
        if isinstance(x, Activations) and x.columns and self.columns_ not in (None, x.columns):
            raise ValueError(
                f"Expected Activations of the columns {self.columns_}, as at the fit, got those of "
                f"{x.columns}. Make them from the columns in that order."
            )
        return super().match_columns(x)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"{type(self).__name__}({values})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_train": None, "_prepared": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _values=dict(self._values), _prepared=None)
        return twin

    @classmethod
    def _declared(cls) -> dict[str, Parameter]:
        names = [name for base in cls.__mro__[::-1] for name in vars(base) if name != "threshold"]
        found = {name: getattr(cls, name, None) for name in [*names, "threshold"]}
        return {name: value for name, value in found.items() if isinstance(value, Parameter)}

    def _require_threshold(self) -> float:
        if self.threshold is None:
            first = "" if self.is_fitted else "fit(x_train, y_train) and then "
            raise ValueError(
                f"{self.name} has no threshold. Call {first}calibrate(x_val), or set one with "
                "set_parameters({'threshold': ...}). A new fit or a change of parameters clears it."
            )
        return self.threshold

    def _settle(self) -> None:
        """Check the parameters against each other and the model."""
        self.network.check(self.reads)

    def _draft_for(self, train: Activations) -> Self:
        """A copy that is about to be fitted, and knows what these rows say of the outputs."""
        draft = copy.copy(self)
        if self._fitted or self.conventions != CURRENT or self.model_change():
            draft._values["threshold"] = draft._fitted_for = draft._loaded_for = None
        draft.columns_, draft.conventions, draft._fitted = train.columns, CURRENT, False
        draft._decide(train.first_labels)
        return draft

    def _decide(self, targets: Any) -> None:
        """Note what linear outputs mean. If neither loss nor targets tell, the last note holds."""
        asked = Extractor.of(self.model, self.from_logits, self.handles_nan)
        if asked.is_studied and not asked.network.route.obstacle:
            decided = asked.decided_by(targets).from_logits
            self.from_logits_ = self.from_logits_ if decided is None else decided

    def _decide_on(self, x: Any, batch_size: int | None, steps: int | None) -> Any:
        """`_decide` by the labels in `x`, if it has any. Use the result in its place."""
        if isinstance(x, Activations):
            self._decide(x.first_labels)
            return x
        source = self.network.open(self.match_columns(x), steps, batch_size)
        self._decide(source.first_labels())
        return source if streams.is_stream(x) else x

    def _learn(self, train: Activations) -> None:
        if self.network.is_studied:
            self.network.taps(*self.reads)  # refuses a model that lacks them
        if self.needs_fit:
            with self.fitting():
                self.columns_ = train.columns
                self._learn_from(train)
            if "predicted" in self.reads:
                self.model_classes_ = self.network.classes
            self._fitted = True
            self._settle()
        if any(parameter.refit for parameter in self._declared().values()):
            self._train = train.read_by(self.network) if train.model is self.model else train

    def _learn_from(self, train: Activations) -> None:
        signals = train.clean(self.network, self.learns_from)
        is_narrow = all(array[0].size <= NARROW for array in trees.leaves(signals))
        with one_blas_thread() if is_narrow else nullcontext():
            self.learn(*signals)

    def _parameters_to_save(self) -> dict[str, Any]:
        told = {"from_logits": self.from_logits, "handles_nan": self.handles_nan or None}
        return self.get_parameters() | {k: v for k, v in told.items() if v is not None}

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is None:
            raise TypeError("A monitor's file holds no model. Pass its model: load(path, model).")
        return cls(model, **parameters, **given)

    def _restore(self, learned: dict[str, Any]) -> None:
        vars(self).update(learned, _fitted=self.needs_fit)

    def _score_block(self, block: Block) -> np.ndarray:
        scores = np.full(len(block), np.inf)
        valid, signals = block.finite(reads := self.reads)
        if valid.any():
            signals = signals if valid.all() else trees.take_rows(signals, valid)
            # Given the inputs, a monitor runs the network, whose back end may need BLAS's threads.
            # Class scores are too narrow to start them.
            is_free = "inputs" in reads or all(signal in _CLASS_SCORES for signal in reads)
            limit = nullcontext() if is_free else one_blas_thread()
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"), limit:
                found = trees.to_numpy(self.score(*signals)).astype(float)
            if found.shape != (valid.sum(),):
                raise ValueError(
                    f"{type(self).__name__}.score must return one number a row, "
                    f"shape ({valid.sum()},), got {found.shape}."
                )
            scores[valid] = np.where(np.isfinite(found), found, np.inf)
        return scores


def score_all(
    monitors: Sequence[Monitor], x: Any, *, batch_size: int | None = None, steps: int | None = None
) -> list[np.ndarray]:
    """Each monitor's `get_scores(x)`, from one pass of the network.

    The pass and all formulas are one program, of which only the scores come back. If a formula
    cannot be part of it or is faster in NumPy, or if `x` is cached `Activations`, the formulas run
    on the host.
    """
    for monitor in monitors:
        monitor.check_fitted()
    if batch_size is not None:
        check_count("batch_size", batch_size)
    named = [monitor for monitor in monitors if monitor.columns_]
    if _columns_of(x) and any(m.columns_ != named[0].columns_ for m in named):  # no pass serves all
        return [score_all([m], x, batch_size=batch_size, steps=steps)[0] for m in monitors]
    x = named[0].match_columns(x) if named else x
    shared_model(monitors)
    readers = _by_network(monitors)
    team = [monitor for own in readers.values() for monitor in own]
    try:
        if not isinstance(x, Activations):
            for network in readers:
                x = network.open(x, steps, batch_size)
    finally:  # a model that has changed is the likelier cause of any error, so that is told first
        for network, own in readers.items():
            is_bound = any(monitor._fitted_for is not None for monitor in own)
            now = network.fingerprint(quick=True) if is_bound else None
            for monitor in own:
                monitor.check_ready(now)
    has_rows = isinstance(x, Source) and x.example is not None and x.rows != 0
    if has_rows and (prepared := program.on_device(team, x)):
        found = _on_device(team, prepared, x, batch_size)
    else:
        found = _on_host(team, x, batch_size)
    scores = dict(zip(map(id, team), found, strict=True))
    return [scores[id(monitor)] for monitor in monitors]


def _on_device(
    team: list[Monitor], prepared: list[Prepared], source: Source, batch_size: int | None
) -> list[np.ndarray]:
    parts: list[list[np.ndarray]] = [[np.empty(0)] for _ in team]
    for found, valid, inputs in program.score_batches(prepared, source, batch_size):
        lost = [at for at, scores in enumerate(found) if (valid & ~np.isfinite(scores)).any()]
        again = _on_host([team[at] for at in lost], inputs, batch_size) if lost else []
        for at, scores in zip(lost, again, strict=True):  # double precision may hold them
            found[at] = np.where(np.isfinite(found[at]), found[at], scores)
        for scores, own in zip(found, parts, strict=True):
            own.append(np.where(valid, scores, np.inf))
    return [*map(np.concatenate, parts)]


def _on_host(team: list[Monitor], x: Any, batch_size: int | None) -> list[np.ndarray]:
    readers = _by_network(team)
    signals = {network: [s for m in own for s in m.reads] for network, own in readers.items()}
    first = next(iter(readers))
    if isinstance(x, Activations):
        blocks: Any = ((each, b) for each in readers for b in x.blocks(each, signals[each]))
    else:
        blocks = _for_each(first.blocks(x, signals[first], batch_size), signals, batch_size)
    parts = {id(monitor): [np.empty(0)] for monitor in team}
    for network, block in blocks:
        for monitor in readers[network]:
            parts[id(monitor)].append(monitor._score_block(block))
    return [np.concatenate(parts[id(monitor)]) for monitor in team]


def _by_network(monitors: Sequence[Monitor]) -> dict[Extractor, list[Monitor]]:
    """The monitors, each once, grouped by the way in which they read their model."""
    groups: dict[Extractor, list[Monitor]] = {}
    for monitor in {id(each): each for each in monitors}.values():
        groups.setdefault(monitor.network, []).append(monitor)
    return groups


def _for_each(
    blocks: Iterable[Block], signals: Mapping[Extractor, Sequence[Signal]], batch_size: int | None
) -> Iterator[tuple[Extractor, Block]]:
    """The blocks of the first extractor, and those that the others make of the same inputs."""
    first, *others = signals
    for block in blocks:
        yield first, block
        for other in others:
            for own in other.blocks(block["inputs"], signals[other], batch_size):
                yield other, own


def shared_model(monitors: Sequence[Monitor]) -> Any:
    """The one model that these monitors look into. Those that read only inputs fit with any."""
    if not monitors:
        raise ValueError("Expected a list of at least one monitor, got an empty one.")
    looking = [m for m in monitors if tuple(m.reads) != ("inputs",)] or [monitors[0]]
    if any(m.model is not looking[0].model for m in looking):
        raise ValueError(
            "Monitors that share a pass must watch one model, but these watch several."
        )
    return looking[0].model


def _columns_of(x: Any) -> Columns:
    return x.columns if isinstance(x, Activations) else columns_of(x)


def prefetch(monitors: Sequence[Monitor], activations: Activations, training: bool = False) -> None:
    """Cache, in one pass, all that the monitors read to score or, with `training`, to fit."""
    wanted: dict[Extractor, list[Signal]] = {}
    for monitor in monitors:
        if monitor.needs_fit or not training:
            signals, network = monitor.learns_from if training else monitor.reads, monitor.network
            with suppress(NotApplicable):  # that is for the monitor to say, when it is used
                if network.is_studied:
                    network.taps(*signals)
                wanted.setdefault(network, []).extend(signals)
    inputs = ["inputs"] * any("inputs" in signals for signals in wanted.values())
    for network, signals in wanted.items():
        if set(signals) - {"inputs"}:
            activations.read_by(network).load(*signals, *inputs)
    activations.load(*inputs)


def fit_all(
    monitors: Sequence[Monitor],
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
) -> list[Monitor]:
    """Fit each monitor on the same rows, and return them."""
    model, handles_nan = shared_model(monitors), any(m.handles_nan for m in monitors)
    train = Activations.of(model, x, y, batch_size=batch_size, steps=steps, handles_nan=handles_nan)
    prefetch([monitor._draft_for(train) for monitor in monitors], train, training=True)
    return [monitor.fit(train) for monitor in monitors]
