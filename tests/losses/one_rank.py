"""One of two gloo ranks. `python one_rank.py FOLDER` is the second."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nnunet_mamba.losses import DeepSupervision, SegmentationLoss


def take_steps(folder, rank):
    """Saves each case's loss, and its gradient under DDP."""
    weights, cases = torch.load(folder / "cases.pt")
    network, results = torch.nn.Conv2d(2, 3, 1), []
    network.load_state_dict(weights)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(network)
        for options, image, target in cases:
            network.zero_grad()
            criterion = DeepSupervision(SegmentationLoss(**options, distributed=True))
            logits = parallel(image.chunk(2)[rank])
            loss = criterion(logits, target.chunk(2)[rank], [logits[:, :1]])
            loss.backward()
            results.append((loss.detach(), network.weight.grad.clone()))
    finally:
        dist.destroy_process_group()
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    take_steps(Path(sys.argv[1]), rank=1)
