"""Race the selective scan, forward and backward, against the best peer that is installed.

python benchmarks/scan.py --device cpu      against mambapy
python benchmarks/scan.py --device cuda     against mamba_ssm's compiled kernel, or else mambapy
"""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measuring import hardware, median_seconds, peak_bytes
from torch import Tensor

from nnunet_mamba.ops import scan_backend
from nnunet_mamba.ops.examples import Named, example, largest_error, output_and_gradients


class Shape(NamedTuple):
    batch: int
    grid: tuple[int, ...]  # one axis: the plain scan
    channels: int
    state: int

    def __str__(self) -> str:
        return f"{self.batch} × {'·'.join(map(str, self.grid))} × {self.channels} × {self.state}"


def levels(batch: int, side: int, widths: Sequence[int], state: int) -> list[Shape]:
    """The four scans of a CS-MUNet whose finest grid is side²."""
    return [Shape(batch, (side >> level,) * 2, width, state) for level, width in enumerate(widths)]


PAPER, SMALL = (64, 256, 512, 1024), (16, 32, 64, 128)
SHAPES = {
    "cpu": [
        *levels(1, 112, PAPER, 16),
        *levels(8, 64, SMALL, 8),
        Shape(1, (20, 24, 28), 32, 16),
        Shape(1, (65536,), 64, 16),
        Shape(4, (3000,), 192, 16),
        Shape(2, (1024,), 128, 16),
    ],
    "cuda": [
        *levels(4, 128, PAPER, 16),
        *levels(32, 64, SMALL, 8),
        Shape(1, (256, 256), 64, 16),
        Shape(1, (64, 64, 64), 64, 16),
        Shape(8, (2048,), 1536, 16),
    ],
}
LENGTHENED = {  # the second shape outgrows the processor's cache at both lengths
    "cpu": [Shape(1, (128, 128), 64, 16), Shape(1, (256, 256), 64, 16)],
    "cuda": [Shape(1, (256, 256), 64, 16), Shape(4, (256, 256), 64, 16)],
}


def mambapy_scans(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    """A peer scans (direction, batch, length, ·), with each direction's A and D."""
    from mambapy.mamba import MambaBlock

    directions = zip(u, delta, A, B, C, D, strict=True)
    return torch.stack([MambaBlock.selective_scan(None, *(x.float() for x in inputs)) for inputs in directions])


def mamba_ssm_scans(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    u, delta, B, C = (x.to(u.dtype).permute(1, 0, 3, 2).contiguous() for x in (u, delta, B, C))
    y = selective_scan_fn(u.flatten(1, 2), delta.flatten(1, 2), A.flatten(0, 1), B, C, D.flatten())
    return y.view(u.shape).permute(1, 0, 3, 2)


def peer_selective_scan(scans: Callable[..., Tensor], **inputs: Tensor) -> Tensor:
    return scans(**{name: tensor[None] for name, tensor in inputs.items()})[0]


def peer_grid_scan(scans: Callable[..., Tensor], u: Tensor, coefficients: Tensor, **rest: Tensor) -> Tensor:
    """grid_scan as it has to be written around a one-direction kernel: with a copy of the tokens for each direction."""
    axes = list(range(1, u.ndim - 1))
    turns = [(axes[j:] + axes[:j], flip) for j in range(len(axes)) for flip in (False, True)]

    def sequences(tensors: Sequence[Tensor]) -> Tensor:
        flat = [x.movedim(order, axes).flatten(1, -2) for x, (order, _) in zip(tensors, turns, strict=True)]
        return torch.stack([x.flip(1) if flip else x for x, (_, flip) in zip(flat, turns, strict=True)])

    weight, A = rest["step_weight"], rest["A"]
    code, B, C = sequences(coefficients.unbind(-2)).split([weight.shape[-1], A.shape[-1], A.shape[-1]], -1)
    scale, gain = (sequences([rest[name][..., None]] * len(turns)) for name in ("step_scale", "input_gain"))
    delta = F.softplus(code @ weight.to(code.dtype).mT[:, None] + rest["step_bias"][:, None, None]) * scale
    outputs = scans(sequences([u] * len(turns)), delta, A, B * gain, C, rest["D"])
    y = u.new_zeros((), dtype=torch.float32)
    for output, (order, flip) in zip(outputs, turns, strict=True):
        y = y + (output.flip(1) if flip else output).view(u.movedim(order, axes).shape).movedim(axes, order)
    return y


def best_peer(device: torch.device) -> tuple[str, Callable[..., Tensor]]:
    if device.type == "cuda":
        try:
            import selective_scan_cuda  # noqa: F401
        except ImportError:
            print("mamba_ssm's compiled kernel is missing (build it with MAMBA_KEEP_CUDA_BUILD=TRUE); racing mambapy.")
        else:
            return "mamba_ssm", mamba_ssm_scans
    return "mambapy", mambapy_scans


def runners(shape: Shape, device: torch.device, scans: Callable[..., Tensor]) -> list[Callable[[], Named]]:
    """Ours and the peer's. On a GPU the inputs are fp16, as under nnU-Net's autocast."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    inputs, dy = example(*shape, rank=math.ceil(shape.channels / 16), dtype=dtype, device=device)
    peer = partial(peer_selective_scan if len(shape.grid) == 1 else peer_grid_scan, scans)
    return [partial(output_and_gradients, inputs, dy, scan) for scan in (None, peer)]


def measure(run: Callable[[], object], device: torch.device, seconds: float) -> tuple[float, float]:
    """Milliseconds and megabytes."""
    return median_seconds(run, device, seconds) * 1e3, peak_bytes(run, device) / 1e6


def race(shape: Shape, device: torch.device, scans: Callable[..., Tensor], seconds: float) -> float | None:
    """Print the shape's row, and return how many times faster ours is."""
    ours, peer = runners(shape, device, scans)
    ms, mb = measure(ours, device, seconds)
    try:
        error = largest_error(ours(), peer())
        peer_ms, peer_mb = measure(peer, device, seconds)
    except torch.OutOfMemoryError:
        print(f"| {shape} | {ms:.2f} | out of memory | | {mb:.1f} | | | |")
        return None
    if not error < (1e-2 if device.type == "cuda" else 1e-4):  # the peer rounds its steps to the inputs' type
        raise SystemExit(f"At {shape}, the results differ from the peer's by {error:.1e}")
    times = f"{ms:.2f} | {peer_ms:.1f} | {peer_ms / ms:.1f}×"
    memory = f"{mb:.1f} | {peer_mb:.0f} | {peer_mb / max(mb, 0.1):.1f}×"
    print(f"| {shape} | {times} | {memory} | {error:.0e} |", flush=True)
    return peer_ms / ms


def lengthen(shape: Shape, device: torch.device, scans: Callable[..., Tensor]) -> None:
    """Time both lengths in turns, so that a change in the machine's load meets both."""
    longer = shape._replace(grid=(10 * shape.grid[0], *shape.grid[1:]))
    short, long = (runners(each, device, scans)[0] for each in (shape, longer))
    times = [median_seconds(long, device, 0, 1) / median_seconds(short, device, 0, 5) for _ in range(3)]
    memory = peak_bytes(long, device) / peak_bytes(short, device)
    print(f"From {shape} to {longer}: {statistics.median(times):.1f}× the time, {memory:.1f}× the memory")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on each timing")
    arguments = parser.parse_args(argv)
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    peer_name, scans = best_peer(device)
    print(f"{hardware(device)}; back end: {scan_backend(device)}\n")
    print(f"| Batch × grid × channels × state | ms | {peer_name} ms | Faster | MB | {peer_name} MB | Smaller | Error |")
    print("|---|" + "--:|" * 7)
    speedups = [race(shape, device, scans, arguments.seconds) for shape in SHAPES[device.type]]
    print(f"\nGeometric mean: {statistics.geometric_mean(filter(None, speedups)):.1f}× faster")
    for shape in LENGTHENED[device.type]:
        lengthen(shape, device, scans)


if __name__ == "__main__":
    main()
