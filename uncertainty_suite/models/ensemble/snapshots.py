"""An ensemble from one training run."""

import math
import warnings
from typing import Any

import keras

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.engine import internals
from uncertainty_suite.models.ensemble import archive
from uncertainty_suite.models.ensemble.store import Store

_LOWERED = "lowered learning rate"


class Snapshots(keras.callbacks.Callback):
    """Makes one `fit` leave a `LazyEnsemble`'s folder (Huang et al., 2017).

    The steps of the fit are divided into equal cycles. In each, the learning rate falls from the
    optimizer's own to 0 along a half cosine, and then the whole model is saved as the next member.
    Between epochs the optimizer has its own rate again, so other callbacks may change that.

    A kill leaves the finished members whole. A fit that goes on from a later epoch, with
    `BackupAndRestore` or `initial_epoch`, keeps them and adds the others.

    ```python
    model.fit(x, y, epochs=6, callbacks=[Snapshots("snapshots", num_models=3)])
    labels, doubt = us.load("snapshots").predict_quantified(x_test, "mutual_information")
    ```

    Args:
        folder: Where the ensemble goes. `us.load(folder)` opens it.
        num_models: How many members to save.
        warm_up: Further cycles at the start, whose weak snapshots are not kept.
        delete_existing: Delete the folder's members when training starts from the first epoch.

    Raises:
        TypeError: If an argument has the wrong type.
        FileExistsError: From `fit`, if the folder holds the members of another run.
        ValueError: From `fit`, if the number of steps is unknown or too small, or the optimizer
            has a schedule of its own.
    """

    def __init__(
        self, folder: PathLike, num_models: int, *, warm_up: int = 0, delete_existing: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(delete_existing, bool):
            raise TypeError(f"delete_existing must be True or False, got {delete_existing!r}.")
        self.folder = Store(folder).folder
        self.num_models = check_count("num_models", num_models)
        self.warm_up = check_count("warm_up", warm_up, minimum=0)
        self.delete_existing = delete_existing
        self._ends: list[int] = []  # the step at which the first cycle starts, and each one's end
        self._saved = self._first_step = 0
        self._peak: float | None = None  # the optimizer's own rate, while that is lowered

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.params.get("steps"):
            raise ValueError(
                "Snapshots needs the number of steps in an epoch, which this data set does not "
                "tell. Pass steps_per_epoch to fit."
            )
        if not internals.has_settable_rate(self.model.optimizer):
            raise ValueError(
                "Snapshots sets the learning rate, but the optimizer has a schedule of its own. "
                "Give it a number, which is the rate at the start of each cycle."
            )
        keras.saving.serialize_keras_object(self.model)  # fails now, and not after a whole cycle
        self._ends, self._peak = [], None
        # An interrupted fit leaves the rate lowered. Undo that, unless the user has set it since.
        peak, lowered = internals.attachments(self.model).pop(_LOWERED, (None, math.nan))
        if math.isclose(self._rate(), lowered, rel_tol=1e-6):
            self.model.optimizer.learning_rate = peak

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step = epoch * self.params["steps"]
        if not self._ends:  # only now is it known where a restored fit goes on
            self._plan()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model, step = self.model, self._first_step + batch
        if self._peak is None:
            self._peak = self._rate()
        start = max(each for each in self._ends if each <= step)
        end = min(each for each in self._ends if each > step)
        share = (1 + math.cos(math.pi * (step - start) / (end - start))) / 2
        model.optimizer.learning_rate = self._peak * share
        internals.attachments(model)[_LOWERED] = self._peak, self._peak * share

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        missing, done = self.num_models - self._saved, min(batch + 1, self.params["steps"])
        is_due = missing > 0 and self._ends[-missing] <= self._first_step + done
        if is_due or done == self.params["steps"]:
            self._restore_rate()  # before anyone saves the optimizer
        if is_due:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._restore_rate()  # the epoch may have been cut short

    def on_train_end(self, logs: Any = None) -> None:
        if self._ends and self._saved < self.num_models:
            usable = f", or predict with models={[*range(self._saved)]}" if self._saved else ""
            warnings.warn(
                f"Training stopped early, so {self.folder} holds {self._saved} of "
                f"{self.num_models} members. Train to the last epoch{usable}.",
                stacklevel=2,
            )

    def _plan(self) -> None:
        """Lay out the cycles, and open the folder."""
        now, store = self._first_step, Store(self.folder)
        afresh = self.delete_existing and not now
        present = store.ids_on_disk() if self.folder.exists() and not afresh else []
        saved, missing = len(present), self.num_models - len(present)
        if present and not (now and missing > 0 and present == [*range(saved)]):
            raise FileExistsError(
                f"{self.folder} holds {saved} members already. Choose another folder, or train "
                "from the first epoch with Snapshots(..., delete_existing=True)."
            )
        ends = self._cycles(0 if present else now, self.warm_up + self.num_models)
        if ends[-missing] <= now:  # the run that saved the others had other cycles
            ends = self._cycles(now, missing)
        store.open(self.num_models, None, afresh)
        self._ends, self._saved = ends, saved

    def _cycles(self, start: int, count: int) -> list[int]:
        """Cut the steps from `start` to the end into `count` cycles, and return their borders."""
        steps = self.params["epochs"] * self.params["steps"] - start
        if steps < (least := 2 * count * self.model.steps_per_execution):
            raise ValueError(
                f"{count} cycles need at least {least} training steps, but this fit has {steps}. "
                "Train for more epochs, or lower num_models."
            )
        return [start + steps * cycle // count for cycle in range(count + 1)]

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _restore_rate(self) -> None:
        if self._peak is not None:
            del internals.attachments(self.model)[_LOWERED]
            self.model.optimizer.learning_rate, self._peak = self._peak, None

    def _save(self) -> None:
        store = Store(self.folder)
        with archive.saved(self.model, 0) as path, store.changing(self.num_models):
            if store.path(self._saved).exists():
                raise FileExistsError(
                    f"Another run has written {store.path(self._saved)}. Give each its own folder."
                )
            store.write(self._saved, path.read_bytes())
        self._saved += 1
