"""nnU-Net's batches, each drawn from a seed of its own: the same whatever the number of workers, and after resuming."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from nnunet_mamba.resources import allowed_cpus


def share_cores(device: torch.device, ranks_here: int) -> tuple[int, int]:
    """The numbers of torch threads and of augmentation workers. nnU-Net would count cores that it may not use."""
    cores = max(1, allowed_cpus() // ranks_here)
    # On a CPU the network needs the cores more than the augmentation does.
    wanted = get_allowed_n_proc_DA() if device.type != "cpu" or "nnUNet_n_proc_DA" in os.environ else cores // 6
    workers = min(wanted, cores)
    threads = max(1, cores - workers) if device.type == "cpu" else 1
    return min(threads, int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or threads)), workers


class SeededBatches(torch.utils.data.Dataset):
    def __init__(self, loader: nnUNetDataLoader, entropy: tuple[int, ...]) -> None:
        self.loader, self.entropy = loader, entropy

    def __getitem__(self, index: int) -> dict[str, Any]:
        for_numpy, for_torch = np.random.SeedSequence([*self.entropy, index]).generate_state(2).tolist()
        np.random.seed(for_numpy)
        random.seed(for_numpy)
        with torch.random.fork_rng(devices=[]):  # in the main process, dropout draws from the same generator
            torch.default_generator.manual_seed(for_torch)
            batch = self.loader.generate_train_batch()
        return batch | {"keys": [str(key) for key in batch["keys"]]}


class BatchStream:
    """Batches `first`, `first + 1`, … from `workers` processes, or from this one."""

    def __init__(
        self, batches: SeededBatches, first: int, workers: int, *, pin_memory: bool, stopping: Callable[[], bool]
    ) -> None:
        self.batches, self.indices, self.stopping = batches, itertools.count(first), stopping
        self.generator = batches.loader  # nnU-Net records its transforms in debug.json
        self.prefetched: Iterator[dict[str, Any]] | None = None
        if workers:
            # Not fork: a forked child aborts in numba's threads. Preloading lets the workers share the imports.
            context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
            context.set_forkserver_preload([__name__, "nnunetv2.training.nnUNetTrainer.nnUNetTrainer"])
            self.prefetched = iter(
                torch.utils.data.DataLoader(
                    batches,
                    batch_size=None,
                    sampler=itertools.count(first),
                    num_workers=workers,
                    pin_memory=pin_memory,
                    worker_init_fn=_prepare_worker,
                    multiprocessing_context=context,
                    generator=torch.Generator(),
                )
            )

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> dict[str, Any]:
        index = next(self.indices)
        if self.prefetched is not None:
            try:
                return next(self.prefetched)
            except Exception:
                if not self.stopping():  # else the signal went to the whole process group, and killed the workers
                    raise
        return self.batches[index]

    def close(self) -> None:
        self.prefetched = None  # the iterator's finaliser ends its workers


def _prepare_worker(_index: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:  # torch watches only the fork server, which outlives a killed trainer
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
