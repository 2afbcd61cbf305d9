"""Our optimizers in Lightning's `Trainer`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback

from steepest.integrations.averages import Averages
from steepest.optim.optimizer import Optimizer

__all__ = ["SteepestCallback"]


class SteepestCallback(Callback):  # type: ignore[misc]
    """Evaluates and saves with the average of `ema_decay` or Schedule-Free, and logs `opt.metrics()`.

    The module keeps its training weights. A checkpoint has them with the optimizer, so that a run resumes exactly.
    """

    def __init__(self) -> None:
        self._averages: list[Averages] = []
        self._evaluation = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a new process, which has its own optimizers."""
        return type(self), ()

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not (optimizers := [each for each in trainer.optimizers if isinstance(each, Optimizer)]):
            raise ValueError("SteepestCallback has nothing to do: configure_optimizers returns no steepest optimizer")
        for averages in self._averages:
            averages.remove()
        self._averages = [Averages(module, optimizer) for optimizer in optimizers]
        # No hook of a callback comes before a checkpoint's weights are taken, or at all with `weights_only`.
        trainer.save_checkpoint = functools.partial(self._save_checkpoint, trainer)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        """With several optimizers, each one's keys begin with its number."""
        if not trainer._logger_connector.should_update_logs:  # as its own monitors ask. Reading waits for a GPU
            return
        for number, optimizer in enumerate(trainer.optimizers):
            if isinstance(optimizer, Optimizer):
                prefix = f"optimizer{number}/" * (len(trainer.optimizers) > 1)
                metrics = {prefix + key: float(value) for key, value in optimizer.metrics().items()}
                module.log_dict(metrics, on_step=True, on_epoch=False, logger=bool(trainer.loggers), batch_size=1)

    def _save_checkpoint(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with self._shown():
            type(trainer).save_checkpoint(trainer, *args, **kwargs)

    @contextlib.contextmanager
    def _shown(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for averages in self._averages:
                stack.enter_context(averages.shown())
            yield

    def _show(self, *_: Any) -> None:
        self._evaluation.enter_context(self._shown())

    def _hide(self, *_: Any) -> None:
        self._evaluation.close()

    on_validation_start = on_test_start = on_predict_start = _show
    on_validation_end = on_test_end = on_predict_end = on_exception = _hide
