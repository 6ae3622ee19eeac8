"""What a person sees of a running training. The bar appears only in a terminal, so log files stay plain."""

import time
from collections.abc import Iterator

from nnunetv2.training.logging.nnunet_logger import LocalLogger
from tqdm import tqdm

_PLOT_SECONDS = 60


class SparinglyPlottedLog(LocalLogger):
    """Drawing progress.png takes longer than a short epoch's validation, so it is redrawn once a minute at most."""

    plotted_at = time.monotonic()

    def plot_progress_png(self, output_folder: str, *, now: bool = False) -> None:
        if now or time.monotonic() - self.plotted_at > _PLOT_SECONDS:
            super().plot_progress_png(output_folder)
            self.plotted_at = time.monotonic()


class Progress:
    def __init__(self, first_epoch: int, epochs: int, steps_per_epoch: int, *, shown: bool) -> None:
        self.epochs, self.steps_per_epoch, self.shown = epochs, steps_per_epoch, shown
        self.done, self.total = 0, (epochs - first_epoch) * steps_per_epoch
        self.started = time.monotonic()

    def steps(self, epoch: int, phase: str, count: int) -> Iterator[int]:
        description = f"epoch {epoch + 1}/{self.epochs} {phase}"
        with tqdm(range(count), description, leave=False, disable=None if self.shown else True, unit="step") as bar:
            for step in bar:
                yield step
                self.done += 1
                left = (time.monotonic() - self.started) / self.done * (self.total - self.done)
                bar.set_postfix_str(f"{tqdm.format_interval(left)} left in all", refresh=False)
