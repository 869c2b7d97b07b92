"""Progress in a terminal, a log or a notebook."""

import time
from collections.abc import Mapping
from typing import Self

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_REFRESH_SECONDS = 0.2


class Display:
    """A bar for each epoch, which ends with its metrics. A log gets only a line for each."""

    def __init__(self, epochs: int, *, enabled: bool) -> None:
        self._epochs, self._shown = epochs, 0.0
        self._console = Console(stderr=True, quiet=not enabled or jax.process_index() > 0)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(15),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.fields[metrics]}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal or self._console.is_jupyter,
        )
        self._cell = None

    def __enter__(self) -> Self:
        if self._console.is_jupyter and not self._console.quiet:
            from IPython.display import display  # Rich's own live display needs ipywidgets.

            self._cell = display(self._bars, display_id=True)
        elif not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def start(self, epoch: int, steps: int | None) -> None:
        self._bars.add_task(f"epoch {epoch + 1}/{self._epochs}", total=steps, metrics="")

    def advance(self, metrics: Mapping[str, float]) -> None:
        self._bars.update(self._bars.task_ids[-1], advance=1, metrics=_summary(metrics))
        if self._cell and time.monotonic() > self._shown + _REFRESH_SECONDS:
            self._cell.update(self._bars)
            self._shown = time.monotonic()

    def finish(self, metrics: Mapping[str, float]) -> None:
        task = self._bars.tasks[-1]
        self._bars.update(task.id, total=task.completed, metrics=_summary(metrics))
        if self._cell:
            self._cell.update(self._bars)
        elif self._bars.disable:
            self._console.out(f"{task.description}  {_summary(metrics)}", highlight=False)


def _summary(metrics: Mapping[str, float]) -> str:
    """With a validation, the only training metric shown is the loss, so that the line fits."""
    names = [name for name in metrics if name.startswith("val_")] or sorted({*metrics} - {"loss"})
    return "  ".join(f"{name} {metrics[name]:.3g}" for name in ["loss", *names])
