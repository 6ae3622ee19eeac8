"""Runs tiles through every fold and mirroring, in batches that suit the device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnunet_mamba.inference.frozen_network import autocast, freeze_network
from nnunet_mamba.inference.threads import submit_ahead
from nnunet_mamba.resources import allowed_cpus, available_memory

_CPU_BATCH_VOXELS = 2**18  # larger batches leave the cache
_GPU_BATCH_VOXELS = 2**24  # fills any card, and keeps 127 channels within 32-bit indices
_CPU_BYTES_PER_VOXEL = 2048  # generous: a float32 U-Net needs about half
_MAX_CPU_WORKERS = 8  # more would wait for the GIL


class _View(NamedTuple):
    number: int
    tile: Tensor
    flipped: tuple[int, ...]


class Ensemble:
    def __init__(
        self,
        networks: Iterable[nn.Module],
        tile_shape: Sequence[int],
        mirror_axes: Sequence[int],
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        """Takes over `networks`. A tile is (channels, ...); `mirror_axes` count from its first spatial axis."""
        self.device, self.dtype = device, dtype
        axes = [axis + 1 for axis in mirror_axes]
        self.mirrorings = [flipped for count in range(len(axes) + 1) for flipped in combinations(axes, count)]
        sample = torch.zeros(1, *tile_shape, device=device)
        self.networks = [freeze_network(network, sample, dtype) for network in networks]
        voxels = math.prod(tile_shape[1:])
        self.workers, self.cores = 1, min(torch.get_num_threads(), allowed_cpus())
        if device.type == "cuda":
            self.batch_size = max(1, min(_GPU_BATCH_VOXELS // voxels, self._tiles_in_free_memory(sample)))
        else:
            self.batch_size = max(1, _CPU_BATCH_VOXELS // voxels)
        if device.type == "cpu":  # whole batches side by side scale better than threads within each small operation
            fitting = available_memory() // (2 * self.batch_size * voxels * _CPU_BYTES_PER_VOXEL)
            self.workers = max(1, min(self.cores, fitting, _MAX_CPU_WORKERS))

    def __str__(self) -> str:
        precision = str(self.dtype or torch.float32).removeprefix("torch.")
        return (
            f"{len(self.networks)} fold(s), {len(self.mirrorings)} view(s) of each tile, {precision} on {self.device}"
        )

    def predict(self, tiles: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yield (number of the tile, float32 logits) in order. The parts of one tile add up to its mean logits."""
        views = (_View(number, tile, flipped) for number, tile in enumerate(tiles) for flipped in self.mirrorings)
        batches = iter(lambda: list(islice(views, self.batch_size)), [])
        threads = torch.get_num_threads()
        torch.set_num_threads(self.cores // self.workers)  # new threads inherit it
        try:
            if self.workers == 1:
                for batch in batches:
                    yield from self._predict_what_fits(batch)
            else:
                with ThreadPoolExecutor(self.workers) as pool:
                    for future in submit_ahead(pool, self._predict_batch, batches, self.workers):
                        yield from future.result()
        finally:
            torch.set_num_threads(threads)

    def _predict_what_fits(self, views: list[_View]) -> Iterator[tuple[int, Tensor]]:
        while views:
            batch = views[: self.batch_size]
            try:
                parts = self._predict_batch(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_size = len(batch) // 2
            else:
                views = views[len(batch) :]
                yield from parts
                del parts

    @torch.inference_mode()
    def _predict_batch(self, views: list[_View]) -> list[tuple[int, Tensor]]:
        batch = torch.stack([view.tile.to(self.device).flip(view.flipped) for view in views])
        share = 1 / (len(self.networks) * len(self.mirrorings))
        sums: dict[int, Tensor] = {}
        for network in self.networks:
            with autocast(self.device, self.dtype):
                outputs = network(batch)
            for view, output in zip(views, outputs, strict=True):
                logits = output.flip(view.flipped)
                sums[view.number] = sums[view.number].add_(logits) if view.number in sums else logits.float()
        return [(number, total.mul_(share)) for number, total in sums.items()]

    def _tiles_in_free_memory(self, sample: Tensor) -> int:
        """Half of the card's free memory goes to batches; the rest is for the sums of overlapping tiles."""
        torch.cuda.reset_peak_memory_stats(self.device)
        resting = torch.cuda.memory_allocated(self.device)
        self._predict_batch([_View(0, sample[0], ())])
        per_tile = torch.cuda.max_memory_allocated(self.device) - resting
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0] // (2 * per_tile)
