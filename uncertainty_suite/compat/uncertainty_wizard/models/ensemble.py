"""The library's `LazyEnsemble`, with uncertainty-wizard's arguments."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from uncertainty_suite import models as ours
from uncertainty_suite.compat.uncertainty_wizard.internal_utils import UncertaintyWizardWarning
from uncertainty_suite.compat.uncertainty_wizard.models.ensemble_utils import (
    EnsembleContextManager,
    ManagerAsContext,
    SaveConfig,
)
from uncertainty_suite.compat.uncertainty_wizard.quantifiers import as_wanted, with_their_aliases
from uncertainty_suite.contexts.devices import has_accelerator
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.models.ensemble.lazy import Where
from uncertainty_suite.models.ensemble.placement import Placement
from uncertainty_suite.quantifiers.result import Results

# The methods take their arguments in another order than those that they override.
# mypy: disable-error-code="override"


class LazyEnsemble(ours.LazyEnsemble):
    """See `us.models.LazyEnsemble`, to whose methods all further `options` are passed on.

    Unlike uncertainty-wizard's, it deletes nothing unless you pass `delete_existing=True`.
    `expect_model` has no effect. A `context` is a class from `ensemble_utils`, or one of ours.
    """

    def __init__(
        self,
        num_models: int,
        model_save_path: PathLike,
        delete_existing: bool = False,
        expect_model: bool = False,
        default_num_processes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_models, model_save_path, delete_existing, default_num_processes, **options
        )
        self.save_config = SaveConfig(str(self.model_save_path))

    def create(
        self,
        create_function: Callable[..., Any],
        num_processes: int | None = None,
        context: Any = None,
        models: Iterable[int] | None = None,
        **options: Any,
    ) -> list[Any]:
        with _where(num_processes, context) as where:
            return super().create(create_function, models=models, **where, **options)

    def modify(
        self,
        map_function: Callable[..., Any],
        num_processes: int | None = None,
        context: Any = None,
        models: Iterable[int] | None = None,
        **options: Any,
    ) -> list[Any]:
        with _where(num_processes, context) as where:
            return super().modify(map_function, models=models, **where, **options)

    def consume(
        self,
        consume_function: Callable[..., Any],
        num_processes: int | None = None,
        context: Any = None,
        models: Iterable[int] | None = None,
        **options: Any,
    ) -> list[Any]:
        with _where(num_processes, context) as where:
            return super().consume(consume_function, models=models, **where, **options)

    def run_model_free(
        self,
        task: Callable[..., Any],
        num_processes: int | None = None,
        context: Any = None,
        num_times: int | None = None,
        **options: Any,
    ) -> list[Any]:
        with _where(num_processes, context) as where:
            return super().run_model_free(task, num_times, **where, **options)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_freq: int | list[int] = 1,
        pickle_arrays: bool = True,
        num_processes: int | None = None,
        context: Any = None,
        **options: Any,
    ) -> list[dict[str, list[float]]]:
        """Train each member with the arguments of Keras's `fit`, and return each history's dict.

        `pickle_arrays` has no effect: large arrays always reach workers through a file.
        """
        with _where(num_processes, context) as where:
            histories = super().fit(
                x,
                y,
                batch_size,
                epochs,
                verbose,
                callbacks,
                validation_split,
                validation_data,
                shuffle,
                class_weight,
                sample_weight,
                initial_epoch,
                steps_per_epoch,
                validation_steps,
                validation_freq=validation_freq,
                **where,
                **options,
            )
        return [each.history for each in histories]

    def predict_quantified(
        self,
        x: Any,
        quantifier: Any,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
        as_confidence: bool | None = None,
        num_processes: int | None = None,
        context: Any = None,
        models: Iterable[int] | None = None,
        return_alias_dict: bool = False,
        **options: Any,
    ) -> Results:
        with _where(num_processes, context) as where:
            results = super().predict_quantified(
                x,
                as_wanted(quantifier),
                batch_size=batch_size,
                verbose=verbose,
                steps=steps,
                as_confidence=as_confidence,
                models=list(models) if isinstance(models, Iterator) else models,
                return_alias_dict=return_alias_dict,
                **where,
                **options,
            )
        return with_their_aliases(results)

    def quantify_predictions(
        self,
        quantifier: Any,
        consume_function: Callable[..., Any],
        as_confidence: bool | None = None,
        num_processes: int | None = None,
        context: Any = None,
        models: Iterable[int] | None = None,
        return_alias_dict: bool = False,
        **options: Any,
    ) -> Results:
        with _where(num_processes, context) as where:
            results = super().quantify_predictions(
                as_wanted(quantifier),
                consume_function,
                as_confidence=as_confidence,
                models=models,
                return_alias_dict=return_alias_dict,
                **where,
                **options,
            )
        return with_their_aliases(results)

    def _placement(self, default: int | None, where: Where) -> Placement:
        """A context manager also applies in the calling process, unless it must choose devices."""
        num_processes, context, executor = where
        if isinstance(context, ManagerAsContext):
            if num_processes is None:
                num_processes = self.default_num_processes
            chooses_devices = "CUDA_VISIBLE_DEVICES" in context.environment(0)
            if num_processes == 0 and not (executor or (chooses_devices and has_accelerator())):
                return Placement(0, context, None)
        return Placement.of(default, num_processes, context, executor)


@contextmanager
def _where(num_processes: int | None, context: Any) -> Iterator[dict[str, Any]]:
    """Yield the library's keywords, between a context manager's `before_start` and `after_end`."""
    if not (inspect.isclass(context) and issubclass(context, EnsembleContextManager)):
        yield {"num_processes": num_processes, "context": context}
        return
    adapted = ManagerAsContext(context)
    if context.max_sequential_tasks_per_process() < 1000:
        warnings.warn(
            "max_sequential_tasks_per_process has no effect. To start new workers for the next "
            "call, use ensemble.release().",
            UncertaintyWizardWarning,
            stacklevel=4,
        )
    context.before_start()
    try:
        yield {"num_processes": num_processes, "context": adapted}
    finally:
        context.after_end()
