"""Race a training step against the same network in plain eager PyTorch, each in a process of its own.

The peer has nnU-Net's default precision and step, torch's own layers and optimiser, and the best installed scan.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from measuring import hardware, median_seconds, peak_bytes
from scan import best_peer, peer_grid_scan
from torch import Tensor, nn

from nnunet_mamba.allocator import keep_freed_memory
from nnunet_mamba.layers import boundary_scan, cpu_kernels, float32
from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.networks import CSMUNet, EViMNet, decoder
from nnunet_mamba.precision import autocast_dtype
from nnunet_mamba.settings import Network, Settings
from nnunet_mamba.training.guard import MAX_GRADIENT_NORM, GuardedStep
from nnunet_mamba.training.optimization import make_optimizer

CLASSES = 9


class Workload(NamedTuple):
    network: Network
    size: str
    batch: int
    patch: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.network}, {self.size}, {self.batch} × {'·'.join(map(str, self.patch))}"


WORKLOADS = {
    "cpu": [
        Workload("evim", "small", 8, (128, 128)),
        Workload("evim", "small", 2, (16, 64, 80)),
        Workload("evim", "paper", 2, (224, 224)),
        Workload("csmunet", "small", 8, (128, 128)),
        Workload("csmunet", "small", 2, (16, 64, 80)),
        Workload("csmunet", "paper", 2, (128, 128)),  # at 224², the peer takes too long
    ],
    "cuda": [Workload("evim", "paper", 12, (224, 224)), Workload("csmunet", "paper", 4, (256, 256))],
}


class Result(NamedTuple):
    first_loss: float
    seconds: float
    peak: int


def make_plain(device: torch.device) -> None:
    """Take back what this package adds to torch's layers."""
    boundary_scan.grid_scan = lambda u, coefficients, *rest: peer_grid_scan(
        best_peer(device)[1],
        u,
        coefficients,
        **dict(zip(["step_weight", "step_bias", "A", "D", "step_scale", "input_gain"], rest, strict=True)),
    )
    decoder.with_dense_gradient = lambda x: x
    del float32.Stem.forward, cpu_kernels.GroupNorm.forward, cpu_kernels.WideDepthwise._conv_forward


def plain_step(network: nn.Module, settings: Settings, device: torch.device) -> Callable[[Callable], float]:
    """As nnUNetTrainer.train_step."""
    kind = partial(torch.optim.SGD, momentum=0.9) if settings.optimizer == "sgd" else torch.optim.AdamW
    optimizer = kind(network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
    scaler = torch.GradScaler(device.type, enabled=device.type == "cuda")

    def step(compute_loss: Callable[[], Tensor]) -> float:
        optimizer.zero_grad(set_to_none=True)
        loss = compute_loss()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


def measure(workload: Workload, device: torch.device, contender: str) -> Result:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    settings = Settings.resolve(workload.network, {"size": workload.size})
    if settings.optimizer == "muon":  # torch's own takes no convolutions, so the peer could not follow
        settings = settings.model_copy(update={"optimizer": "adamw"})
    kind = {"evim": EViMNet, "csmunet": CSMUNet}[workload.network]
    network = kind(1, CLASSES, workload.patch, settings.size, deep_supervision=True).to(device)
    image = torch.randn(workload.batch, 1, *workload.patch).to(device)
    target = torch.randint(CLASSES, image.shape, dtype=torch.int16).to(device)
    loss = DeepSupervision(SegmentationLoss(settings.overlap_loss, settings.overlap_weight))
    dtype = autocast_dtype(device) if contender == "ours" or device.type == "cuda" else None
    if contender == "plain":
        make_plain(device)
        step = plain_step(network, settings, device)
    else:
        optimizer = make_optimizer(network, settings.optimizer, settings.learning_rate, settings.weight_decay)
        step = GuardedStep(network, optimizer, torch.GradScaler() if dtype == torch.float16 else None)
        if device.type == "cuda":
            network = torch.compile(network)
        else:
            keep_freed_memory()

    def compute_loss() -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            logits, foreground = network(image, with_foreground=True)
            return loss(logits, target, foreground)

    losses = []
    peak = peak_bytes(lambda: losses.extend(step(compute_loss) for _ in range(2)), device)
    return Result(losses[0], median_seconds(lambda: step(compute_loss), device, seconds=2), peak)


def race(device: torch.device, workloads: list[Workload]) -> None:
    contenders = ["plain", "ours"] + (["ours in float32"] if device.type == "cpu" and autocast_dtype(device) else [])
    print(f"Training step on {hardware(device)}; the peer scans with {best_peer(device)[0]}")
    print(f"| Network, size, batch × patch | {' | '.join(contenders)} |\n{'|---' * (1 + len(contenders))}|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for workload in workloads:
            plain, *ours = (pool.submit(measure, workload, device, each).result() for each in contenders)
            if any(abs(result.first_loss / plain.first_loss - 1) > 0.02 for result in ours):
                raise SystemExit(f"The losses disagree for {workload}: {plain}, {ours}")
            cells = [f"{result.seconds:.3f} s, {result.peak / 2**30:.2f} GB" for result in (plain, *ours)]
            cells[1:] = [f"{cell}: {plain.seconds / r.seconds:.1f}×" for cell, r in zip(cells[1:], ours, strict=True)]
            print(f"| {workload} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", help='such as "evim" or "csmunet, paper"')
    arguments = parser.parse_args()
    chosen = [workload for workload in WORKLOADS[arguments.device] if arguments.only in str(workload)]
    race(torch.device(arguments.device), chosen)
