"""The resolutions of a network, from a patch size and, if there is one, a plan's strides and kernels."""

from collections.abc import Sequence

from nnunet_mamba.layers.level import Level, Norm

type PerStage = Sequence[Sequence[int]]


def plan_levels(
    patch_size: Sequence[int], steps: int, strides: PerStage | None, kernel_sizes: PerStage | None, norm: Norm
) -> list[Level]:
    """Full resolution and `steps` coarser levels. `strides` and `kernel_sizes` begin at full resolution, as in a plan.

    An axis is no longer halved once it is two voxels wide, so a normalisation has several values even at batch 1.
    """
    dimensions = len(patch_size)
    if dimensions not in (2, 3) or min(patch_size) < 1 or max(patch_size) < 2:
        raise ValueError(f"patch_size needs two or three positive sizes, such as (224, 224), not {tuple(patch_size)}")
    unit = (1,) * dimensions
    strides = strides or [unit] + [(2,) * dimensions] * steps
    kernel_sizes = kernel_sizes or [(3,) * dimensions]
    levels, grid = [Level(tuple(kernel_sizes[0]), unit, norm)], list(patch_size)
    for index in range(1, steps + 1):
        planned = strides[index] if index < len(strides) else unit
        stride = tuple(step if size > step else 1 for size, step in zip(grid, planned, strict=True))
        grid = [-(-size // step) for size, step in zip(grid, stride, strict=True)]
        levels.append(Level(tuple(kernel_sizes[min(index, len(kernel_sizes) - 1)]), stride, norm))
    return levels
