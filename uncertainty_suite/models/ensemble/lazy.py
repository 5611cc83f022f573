"""A deep ensemble whose members live on disk."""

import inspect
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypedDict, Unpack

import keras
import numpy as np

from uncertainty_suite.contexts import Context
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import join
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.models.ensemble import compiled, dispatch, prediction, tasks, training
from uncertainty_suite.models.ensemble.loaded import LoadedMembers
from uncertainty_suite.models.ensemble.store import Member, Store
from uncertainty_suite.models.ensemble.tasks import Settings
from uncertainty_suite.models.ensemble.workers import POOL
from uncertainty_suite.models.predictor import Chunk, Outputs, Predictor, Request, Tracer, gather
from uncertainty_suite.quantifiers import Head, Scorer, quantify
from uncertainty_suite.quantifiers.scoring import Wanted, as_outputs

Ids = Iterable[int] | None


class Where(TypedDict, total=False):
    """The keywords that say where members run."""

    num_processes: int | None
    context: Context | None
    executor: Executor | None


class LazyEnsemble(Predictor):
    """A deep ensemble (Lakshminarayanan et al., 2017) whose members are loaded only when needed.

    The constructor opens the folder, or makes it. Every method also takes these keywords:

    - `models`: the ids of the members to use; all by default.
    - `num_processes`: 0 runs members in this process, and n in n warm workers. None starts here,
      and hands the remaining members to workers if the time that one takes shows that it pays.
      It never moves a function or callback of yours, whose side effects a worker would lose.
    - `context`: a `contexts.Context` that prepares the workers.
    - `executor`: any `concurrent.futures.Executor`, to use in place of our workers.
    - `verbose`: "auto" shows a progress bar on long calls, 1 always and 0 never.

    If some members fail, the others finish and are kept, and then `EnsembleError` is raised.

    Args:
        num_models: How many members there are. Their ids count from 0.
        model_save_path: The folder.
        delete_existing: Delete the members that the folder holds, and no other file.
        default_num_processes: What `num_processes=None` stands for.
        seed: Member i is seeded from (seed, i). None uses the folder's seed, if it has one.
        custom_objects: Classes and functions that the members need and that are not registered
            with Keras. Those of the members that this object has made are known to it.
        safe_mode: False lets Keras load Python lambdas, which can run any code.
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
    def load(cls, folder: PathLike, **options: Any) -> "LazyEnsemble":
        """Open an existing ensemble. `options` are the constructor's."""
        store = Store(folder)
        if (manifest := store.manifest()) is None:
            raise FileNotFoundError(
                f"Expected an ensemble's folder, but {folder} holds no ensemble.json. "
                "LazyEnsemble(num_models, folder) starts one, and keeps any members that are there."
            )
        if uncounted := store.scan([manifest.num_models])[0]:
            raise ValueError(
                f"ensemble.json counts {manifest.num_models} members, but {uncounted[0].path} is "
                "one more. Correct num_models there, or move the file out of the folder."
            )
        return cls(manifest.num_models, folder, **options)

    @property
    def model_save_path(self) -> Path:
        return self._store.folder

    def __repr__(self) -> str:
        return f"LazyEnsemble({self.num_models}, {str(self.model_save_path)!r})"

    def create(
        self,
        create_function: Callable[[int], tuple[keras.Model, Any]],
        resume: bool = False,
        *,
        models: Ids = None,
        verbose: Verbosity = "auto",
        **where: Unpack[Where],
    ) -> list[Any]:
        """Make members with `create_function(id) -> (model, report)`, and return the reports.

        Members named in `models` are replaced. With `resume`, only missing and truncated members
        are made, and the report of each of the others is None.
        """
        ids, task = self._ids(models), tasks.Call(create_function, keeps_model=True)
        with self._store.changing(self.num_models):
            wanted = list(self._store.scan(ids)[1]) if resume else ids
            if (
                not resume
                and models is None
                and (present := set(self._store.ids_on_disk()) & set(ids))
            ):
                raise FileExistsError(
                    f"{self.model_save_path} holds {len(present)} members already. Pass "
                    "resume=True to make only the missing ones, or models=[...] to replace some; "
                    "or start afresh with LazyEnsemble(..., delete_existing=True)."
                )
            self._store.write_manifest(self.num_models, self.seed)
            reports = self._run("Creating", task, dict.fromkeys(wanted), verbose, where)
            dispatch.warn_of_twins(self._store.scan(range(self.num_models))[0])
        return [reports.get(id_) for id_ in ids]

    def modify(
        self,
        map_function: Callable[[int, keras.Model], tuple[keras.Model, Any]],
        *,
        models: Ids = None,
        verbose: Verbosity = "auto",
        **where: Unpack[Where],
    ) -> list[Any]:
        """Replace members by `map_function(id, model) -> (model, report)`; return the reports."""
        task = tasks.Call(map_function, keeps_model=True)
        with self._store.changing(self.num_models):
            return self._run_on("Modifying", task, self._members(models), verbose, where)

    def consume(
        self,
        consume_function: Callable[[int, keras.Model], Any],
        *,
        models: Ids = None,
        verbose: Verbosity = "auto",
        **where: Unpack[Where],
    ) -> list[Any]:
        """Return `consume_function(id, model)` for each member. Changes to `model` are not kept."""
        task = tasks.Call(consume_function)
        return self._run_on("Running", task, self._members(models), verbose, where)

    def run_model_free(
        self,
        task: Callable[[int], Any],
        num_times: int | None = None,
        *,
        verbose: Verbosity = "auto",
        **where: Unpack[Where],
    ) -> list[Any]:
        """Return `task(id)` for `num_times` ids, by default one for each member. It loads none."""
        count = self.num_models if num_times is None else check_count("num_times", num_times, 0)
        results = self._run(
            "Running", tasks.Call(task), dict.fromkeys(range(count)), verbose, where
        )
        return list(results.values())

    def fit(self, *args: Any, models: Ids = None, **kwargs: Any) -> list[keras.callbacks.History]:
        """Train each member, with the arguments of `keras.Model.fit`, and return the histories.

        Each member sees arrays in its own order and gets its own copy of the callbacks. `x`, `y`,
        `sample_weight`, `validation_data` and `callbacks` may be functions of the member's id.
        """
        where = _take_where(kwargs)
        task, verbose = training.Fit.checked(*args, **kwargs)
        with self._store.changing(self.num_models):
            members = self._members(models)
            return self._run_on("Training", task, members, verbose, where, task.epochs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        *,
        handles_nan: bool = False,
        **options: Any,
    ) -> Any:
        """Return the mean of the members' outputs. The arguments are `predict_quantified`'s."""
        request = Request(
            True, False, False, batch_size=batch_size, handles_nan=handles_nan, options=options
        )
        source = self.open_inputs(x, request, steps)
        if source.example is None:
            return np.empty(0, np.float32)

        def average(chunk: Chunk, first_row: int) -> Tree:
            means = trees.map_leaves(lambda leaf: leaf.mean(axis=1), chunk.samples)
            return trees.blank_rows(means, ~chunk.valid)

        return gather(self.run(source, request), average, source, verbose)

    def quantify_predictions(
        self,
        quantifier: Wanted,
        consume_function: Callable[[int, keras.Model], Any],
        *,
        as_confidence: bool | None = None,
        models: Ids = None,
        verbose: Verbosity = "auto",
        **options: Any,
    ) -> Any:
        """Quantify what `consume_function(id, model)` returns: outputs, with a row for each input.

        They are read as plain arrays, by `quantify`, whose keywords may be given.
        """
        scorer, members = Scorer(quantifier, as_confidence), self._members(models)
        scorer.check_sample_count(len(members), options.get("head", Head.UNKNOWN))
        where = _take_where(options)
        inspect.signature(quantify).bind(None, quantifier, **options)
        results = self._run_on("Running", tasks.Call(consume_function), members, verbose, where)
        outputs = [as_outputs(result) for result in results]
        prediction.check_shapes(members, outputs)
        if scorer.needs_samples:
            prediction.refuse_identical(members, outputs)
        samples = prediction.stack(outputs)
        return quantify(samples, quantifier, sampled=True, as_confidence=as_confidence, **options)

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        if isinstance(x, Source):
            return x
        shapes = None
        if not isinstance(x, np.ndarray):  # a stream may lack the batch axis, and a table has names
            shapes = prediction.row_shapes(*self._choose(**request.options), request)
        return Source(x, steps, shapes, request.batch_size or KERAS_BATCH_SIZE)

    def run(self, source: Source, request: Request) -> Outputs:
        return prediction.run(*self._choose(**request.options), source, request)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        return self.in_memory(**request.options).tracer(example, request)

    def in_memory(self, models: Ids = None) -> LoadedMembers:
        """Load the members all at once, for prediction, into a layer that lists them as `members`.

        While that layer is in use and the files stay as they are, the same one is returned.
        """
        members = self._members(models)
        with keras.saving.custom_object_scope(self.custom_objects):
            return LoadedMembers.of(members, self.safe_mode)

    def fingerprint(self) -> str:
        """A hash of all members' weights, which loads none. A copy of the folder has the same."""
        return join(f"{member.id}:{member.fingerprint}" for member in self._members(None))

    @staticmethod
    def release() -> None:
        """Stop the idle workers, and drop the compiled models that all ensembles keep for speed."""
        POOL.stop_idle()
        compiled.clear()

    def _ids(self, models: Ids) -> list[int]:
        if models is None:
            return list(range(self.num_models))
        if not isinstance(models, Iterable):
            raise TypeError(
                f"models must be a list of members' ids such as [0, 2], got {models!r}."
            )
        ids = sorted(check_count("Each id in models", id_, minimum=0) for id_ in models)
        if not ids or ids[-1] >= self.num_models or len(set(ids)) < len(ids):
            raise ValueError(
                f"models must name ids from 0 to {self.num_models - 1}, each once, got {ids}."
            )
        return ids

    def _members(self, models: Ids) -> list[Member]:
        ids = self._ids(models)
        self._store.check_size(self.num_models)
        return self._store.members(ids)

    def _choose(self, models: Ids = None, **where: Any) -> tuple[list[Member], dispatch.Dispatcher]:
        if isinstance(models, Iterator):  # a prediction reads it twice
            raise TypeError(
                "models must be a list of members' ids such as [0, 2], not an iterator."
            )
        return self._members(models), self._dispatcher(where)

    def _dispatcher(self, where: Mapping[str, Any], may_move: bool = True) -> dispatch.Dispatcher:
        if unknown := where.keys() - Where.__annotations__.keys():
            raise TypeError(
                f"Unknown keyword {min(unknown)!r}. Those that say where members run are "
                f"{', '.join(Where.__annotations__)}."
            )
        default = self.default_num_processes
        placement = dispatch.Placement.of(default if may_move else default or 0, **where)
        settings = Settings.capture(self.custom_objects, self.safe_mode)
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return dispatch.Dispatcher(placement, settings, seed, self._store, self.custom_objects)

    def _run(
        self,
        title: str,
        task: tasks.Task,
        members: Mapping[int, Member | None],
        verbose: Verbosity,
        where: Where,
        steps: int = 1,
    ) -> dict[int, Any]:
        dispatcher = self._dispatcher(
            where, isinstance(task, training.Fit) and task.is_self_contained
        )
        with progress(title, steps * len(members), verbose) as advance:
            return dispatcher.run(task, members, advance, steps)

    def _run_on(self, title: str, task: tasks.Task, members: Sequence[Member], *rest: Any) -> list:
        return list(self._run(title, task, {each.id: each for each in members}, *rest).values())


def _take_where(kwargs: dict[str, Any]) -> Any:
    return {name: kwargs.pop(name) for name in Where.__annotations__ if name in kwargs}
