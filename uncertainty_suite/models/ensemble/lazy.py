"""A deep ensemble whose members live on disk."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Self, TypeVar

import keras
import numpy as np

from uncertainty_suite.contexts import Context
from uncertainty_suite.core.checks import check_count, check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import join
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import KERAS_BATCH_SIZE, Source
from uncertainty_suite.models.ensemble import compiled, dispatch, prediction, tasks, training
from uncertainty_suite.models.ensemble.loaded import LoadedMembers
from uncertainty_suite.models.ensemble.placement import Placement
from uncertainty_suite.models.ensemble.store import Member, Store, chosen_ids
from uncertainty_suite.models.ensemble.tasks import Settings
from uncertainty_suite.models.ensemble.workers import POOL
from uncertainty_suite.models.mean import predict_mean
from uncertainty_suite.models.predictor import Outputs, Predictor, Tracer
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Scorer
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.result import Arrays, Results
from uncertainty_suite.quantifiers.scoring import Wanted, as_outputs, quantify

Report = TypeVar("Report")
Where = tuple[int | None, Context | None, Executor | None]
"""The arguments `num_processes`, `context` and `executor` of a call."""

_OPTIONS = ("models", "num_processes", "context", "executor")
_CALLING = "Calling your function"


class LazyEnsemble(Predictor):
    """A deep ensemble (Lakshminarayanan et al., 2017) whose members are loaded only when needed.

    The constructor opens the folder, or makes it. `create` makes the members, `fit` trains them,
    and `predict_quantified` reads their disagreement as uncertainty. If some members fail, the
    others finish and are kept, and then `EnsembleError` is raised.

    >>> import tempfile
    >>> def create(member):
    ...     return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")]), None
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ensemble = LazyEnsemble(2, folder, seed=0)
    ...     reports = ensemble.create(create)
    ...     labels, doubt = ensemble.predict_quantified(np.eye(4), "mutual_information")
    >>> doubt.shape
    (4,)

    Args:
        num_models: How many members there are. Their ids count from 0.
        model_save_path: The folder.
        delete_existing: Delete the members that the folder holds, and no other file.
        default_num_processes: What `num_processes=None` stands for in the methods.
        seed: Member i is seeded from (seed, i). None uses the folder's seed, if it has one.
        custom_objects: Classes and functions that the members need and that are not registered
            with Keras. This object knows those of the members that it has made itself.
        safe_mode: False lets Keras load Python lambdas, which can run any code.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the folder holds an ensemble of another size, or is a URL.
    """

    def __init__(
        self,
        num_models: int,
        model_save_path: PathLike,
        delete_existing: bool = False,
        default_num_processes: int | None = None,
        seed: int | None = None,
        *,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool = True,
    ) -> None:
        self.num_models = check_count("num_models", num_models)
        if default_num_processes is not None:
            default_num_processes = check_count("default_num_processes", default_num_processes, 0)
        if not isinstance(delete_existing, bool):
            raise TypeError(f"delete_existing must be True or False, got {delete_existing!r}.")
        self.default_num_processes = default_num_processes
        self.custom_objects = dict(custom_objects or {})
        self.safe_mode = safe_mode
        self._store = Store(model_save_path)
        seed = check_seed(seed)
        stored = self._store.open(self.num_models, seed, delete_existing)
        self.seed = stored.seed if seed is None else seed

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        default_num_processes: int | None = None,
        seed: int | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool = True,
    ) -> Self:
        """Open an existing ensemble, whose folder says how many members it has.

        Args:
            folder: The ensemble's `model_save_path`.
            default_num_processes, seed, custom_objects, safe_mode: As for the constructor.

        Returns:
            The ensemble. No member is loaded yet.

        Raises:
            FileNotFoundError: If the folder holds no `ensemble.json`.
            ValueError: If that file is damaged, or counts fewer members than there are.
        """
        return cls(
            Store(folder).stored_size(),
            folder,
            default_num_processes=default_num_processes,
            seed=seed,
            custom_objects=custom_objects,
            safe_mode=safe_mode,
        )

    @property
    def model_save_path(self) -> Path:
        """The folder, as an absolute path."""
        return self._store.folder

    def __repr__(self) -> str:
        return f"LazyEnsemble({self.num_models}, {str(self.model_save_path)!r})"

    def create(
        self,
        create_function: Callable[[int], tuple[keras.Model, Report]],
        resume: bool = False,
        *,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
        verbose: Verbosity = "auto",
    ) -> list[Report | None]:
        """Make the members, and save them.

        Args:
            create_function: Gets a member's id, and returns `(model, report)`. The report is
                anything that you want back, or None. Set no seed in it: each member has its own.
            resume: Make only the members that are missing or truncated.
            models: The ids of the members to make, which replace any that exist; all by default.
            num_processes: 0 or None runs the function in this process, and n in n workers. A
                worker runs a copy of the function, so only what that returns comes back.
            context: Prepares the workers, such as `us.contexts.Gpus({0: 2})`.
            executor: Any `concurrent.futures.Executor`, to use in place of our workers.
            verbose: "auto" shows a progress bar on long calls, 1 always and 0 never.

        Returns:
            The reports, in the order of the ids; None for a member that `resume` has skipped.

        Raises:
            FileExistsError: If there are members already, and neither `resume` nor `models`.
        """
        ids = chosen_ids(models, self.num_models)
        task = tasks.Call(create_function, keeps_model=True)
        with self._store.changing(self.num_models):
            wanted = list(self._store.scan(ids).faults) if resume else ids
            present = set(self._store.ids_on_disk()) & set(ids)
            if present and not resume and models is None:
                raise FileExistsError(
                    f"{self.model_save_path} holds {len(present)} members already. Pass "
                    "resume=True to make only the missing ones, or models=[...] to replace some; "
                    "or start afresh with LazyEnsemble(..., delete_existing=True)."
                )
            self._store.write_manifest(self.num_models, self.seed)
            where = num_processes, context, executor
            reports = self._run("Creating members", task, dict.fromkeys(wanted), where, verbose)
            dispatch.warn_of_identical(self._store.scan(range(self.num_models)).members)
        return [reports.get(id_) for id_ in ids]

    def modify(
        self,
        map_function: Callable[[int, keras.Model], tuple[keras.Model, Report]],
        *,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
        verbose: Verbosity = "auto",
    ) -> list[Report]:
        """Change or replace each member, and save it.

        Args:
            map_function: Gets a member's id and its model, and returns `(model, report)`.
            models: The ids of the members to change; all by default.
            num_processes, context, executor, verbose: As in `create`.

        Returns:
            The reports, in the order of the ids.
        """
        task, where = tasks.Call(map_function, keeps_model=True), (num_processes, context, executor)
        with self._store.changing(self.num_models):
            reports = self._run("Modifying members", task, self._by_id(models), where, verbose)
        return list(reports.values())

    def consume(
        self,
        consume_function: Callable[[int, keras.Model], Report],
        *,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
        verbose: Verbosity = "auto",
    ) -> list[Report]:
        """Call a function with each member. What it changes in the model is not saved.

        Args:
            consume_function: Gets a member's id and its model.
            models: The ids of the members to use; all by default.
            num_processes, context, executor, verbose: As in `create`.

        Returns:
            What the function returned, in the order of the ids.
        """
        task, where = tasks.Call(consume_function), (num_processes, context, executor)
        return list(self._run(_CALLING, task, self._by_id(models), where, verbose).values())

    def run_model_free(
        self,
        task: Callable[[int], Report],
        num_times: int | None = None,
        *,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
        verbose: Verbosity = "auto",
    ) -> list[Report]:
        """Call a function with each id, seeded as that member would be, and load no model.

        Args:
            task: Gets an id.
            num_times: How many ids there are; by default, as many as members.
            num_processes, context, executor, verbose: As in `create`.

        Returns:
            What the function returned, in the order of the ids.
        """
        count = self.num_models if num_times is None else check_count("num_times", num_times, 0)
        ids, where = dict.fromkeys(range(count)), (num_processes, context, executor)
        return list(self._run(_CALLING, tasks.Call(task), ids, where, verbose).values())

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbosity = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
    ) -> list[keras.callbacks.History]:
        """Train each member with `keras.Model.fit`, and save it.

        Args:
            x, y, sample_weight, validation_data: As in Keras, and each member sees the rows of
                arrays in an order of its own. Each may also be a function that gets a member's id
                and returns that member's data; one given as `x` may return `(x, y)`. Use that for
                bagging, for generators, and for `tf.data` in workers.
            batch_size, epochs, validation_split, shuffle, class_weight, initial_epoch: As in Keras.
            steps_per_epoch, validation_steps, validation_batch_size, validation_freq: As in Keras.
            verbose: "auto" shows one progress bar for all members on long calls, 1 always, 0 never.
            callbacks: Each member gets a copy, whose files are named after the member. Or a
                function that gets a member's id and returns its callbacks.
            models: The ids of the members to train; all by default.
            num_processes: 0 trains in this process, and n in n workers. None starts here, and moves
                to workers if the first member's time shows that they pay. It never moves a
                function, callback class or data set of yours, whose side effects would be lost.
            context, executor: As in `create`.

        Returns:
            A `History` for each member, in the order of the ids.

        Raises:
            EnsembleError: Once the other members have finished, if some have failed.
        """
        task = training.Fit.of(locals())
        with self._store.changing(self.num_models):
            members, where = self._by_id(models), (num_processes, context, executor)
            histories = self._run("Training members", task, members, where, verbose)
        return list(histories.values())

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        *,
        handles_nan: bool = False,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
    ) -> Arrays:
        """Average what the members predict.

        Args:
            x, batch_size, verbose, steps, handles_nan: As in `predict_quantified`.
            models: The ids of the members to use; all by default.
            num_processes, context, executor: As in `fit`.

        Returns:
            The mean of the raw outputs, in their structure. An input with NaN gives NaN.
        """
        request = Request(
            point=True,
            samples=False,
            scoring=False,
            batch_size=batch_size,
            handles_nan=handles_nan,
            options=dict(zip(_OPTIONS, (models, num_processes, context, executor), strict=True)),
        )
        return predict_mean(self, x, request, steps, verbose)

    def quantify_predictions(
        self,
        quantifier: Wanted,
        consume_function: Callable[[int, keras.Model], Any],
        *,
        as_confidence: bool | None = None,
        from_logits: bool | None = None,
        multi_label: bool | None = None,
        return_alias_dict: bool = False,
        head: Head = Head.UNKNOWN,
        models: Iterable[int] | None = None,
        num_processes: int | None = None,
        context: Context | None = None,
        executor: Executor | None = None,
        verbose: Verbosity = "auto",
    ) -> Results:
        """Quantify outputs that a function of yours computes with each member.

        Args:
            quantifier, as_confidence, from_logits, multi_label, return_alias_dict, head: As in
                `us.quantify`, which gets the members' outputs as samples.
            consume_function: Gets a member's id and its model, and returns outputs with a row for
                each input.
            models, num_processes, context, executor, verbose: As in `consume`.

        Returns:
            `(predictions, scores)`, or a list or dict of such pairs.
        """
        scorer, by_id = Scorer(quantifier, as_confidence), self._by_id(models)
        scorer.check_sample_count(len(by_id), head)
        task, where = tasks.Call(consume_function), (num_processes, context, executor)
        outputs = [*map(as_outputs, self._run(_CALLING, task, by_id, where, verbose).values())]
        members = list(by_id.values())
        prediction.check_shapes(members, outputs)
        if scorer.needs_samples:
            prediction.refuse_identical(members, outputs)
        return quantify(
            prediction.stack(outputs),
            quantifier,
            sampled=True,
            as_confidence=as_confidence,
            from_logits=from_logits,
            multi_label=multi_label,
            return_alias_dict=return_alias_dict,
            head=head,
        )

    def in_memory(self, models: Iterable[int] | None = None) -> LoadedMembers:
        """Load the members all at once, for prediction only.

        Args:
            models: The ids of the members to load; all by default.

        Returns:
            A Keras layer whose `members` are the models. While it is in use and the files stay as
            they are, the same layer is returned again.
        """
        members = self._members(models)
        with keras.saving.custom_object_scope(self.custom_objects):
            return LoadedMembers.of(members, self.safe_mode)

    def fingerprint(self) -> str:
        """Return a hash of all members' weights, without loading any. A copy has the same hash."""
        return join(f"{member.id}:{member.fingerprint}" for member in self._members(None))

    @staticmethod
    def release() -> None:
        """Stop the idle workers, and drop the compiled models that all ensembles keep for speed."""
        POOL.stop_idle()
        compiled.clear()

    # What a `Predictor` supplies.

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        if isinstance(x, Source):
            return x
        shapes = None
        if not isinstance(x, np.ndarray):  # a stream may lack the batch axis, and a table has names
            shapes = prediction.row_shapes(*self._prepare(request), request)
        return Source(x, steps, shapes, request.batch_size or KERAS_BATCH_SIZE)

    def run(self, source: Source, request: Request) -> Outputs:
        return prediction.run(*self._prepare(request), source, request)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        return self.in_memory(**request.options).tracer(example, request)

    def _members(self, models: Iterable[int] | None) -> list[Member]:
        ids = chosen_ids(models, self.num_models)
        self._store.check_size(self.num_models)
        return self._store.members(ids)

    def _by_id(self, models: Iterable[int] | None) -> dict[int, Member]:
        return {member.id: member for member in self._members(models)}

    def _prepare(self, request: Request) -> tuple[list[Member], dispatch.Dispatcher]:
        """The members that a prediction asks for, and what runs them."""
        if unknown := request.options.keys() - _OPTIONS:
            raise TypeError(
                f"Unknown keyword {min(unknown)!r}. An ensemble also takes {', '.join(_OPTIONS)}."
            )
        models, num_processes, context, executor = map(request.options.get, _OPTIONS)
        if isinstance(models, Iterator):  # a prediction reads it twice
            raise TypeError(
                "models must be a list of members' ids such as [0, 2], not an iterator."
            )
        return self._members(models), self._dispatcher((num_processes, context, executor), True)

    def _placement(self, default: int | None, where: Where) -> Placement:
        return Placement.of(default, *where)

    def _dispatcher(self, where: Where, may_move: bool) -> dispatch.Dispatcher:
        """With `may_move`, a call that names no place may move to workers by itself."""
        default = self.default_num_processes
        placement = self._placement(default if may_move else default or 0, where)
        settings = Settings.capture(self.custom_objects, self.safe_mode)
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return dispatch.Dispatcher(placement, settings, seed, self._store, self.custom_objects)

    def _run(
        self,
        label: str,
        task: tasks.Task,
        members: Mapping[int, Member | None],
        where: Where,
        verbose: Verbosity,
    ) -> dict[int, Any]:
        """Run a task for each id under one progress bar, and return the results by id."""
        steps, may_move = 1, False
        if isinstance(task, training.Fit):
            steps, may_move = task.epochs, task.is_self_contained
        dispatcher = self._dispatcher(where, may_move)
        with progress(label, steps * len(members), verbose) as advance:
            return dispatcher.run(task, members, advance, steps)
