"""CS-MUNet's Eq. 1, 2 and 4 to 9."""

import naive_layers as naive
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from naive_layers import Weights, assert_matches, each_geometry, features, randomised, tensor
from scipy import ndimage, special

from nnunet_mamba.layers.basm import BASM, SASF
from nnunet_mamba.layers.boundary import BoundaryPosterior, GuidanceMap, soft_distance
from nnunet_mamba.layers.boundary_scan import BoundaryModulation, DirectionalScan
from nnunet_mamba.layers.level import Level

EPSILON = 1e-6


def guidance_map(encoded, decoded, w, level):
    """Eq. 1. Returns M and the logits of P_fg."""
    lengths = np.linalg.norm(encoded, axis=1, keepdims=True) * np.linalg.norm(decoded, axis=1, keepdims=True)
    cosine = (encoded * decoded).sum(1, keepdims=True) / lengths
    spanned = [axis for axis, planned in enumerate(level.kernel, 2) if planned > 1]
    squares = 0
    for along in spanned:
        slope = cosine
        for axis in spanned:
            slope = ndimage.correlate1d(slope, [-1, 0, 1] if axis == along else [0.25, 0.5, 0.25], axis, mode="nearest")
        squares += slope**2
    logits = naive.pointwise(decoded, w.foreground)
    evidence = w.edge_weight * np.sqrt(squares + EPSILON) + w.foreground_weight * naive.sigmoid(logits)
    return naive.sigmoid(evidence), logits


def sasf(x, M, w, level):
    """Eq. 2."""
    scales = [naive.depthwise(x, w.filters[index], naive.window(level, size)) for index, size in enumerate((3, 5, 7))]
    return naive.pointwise(np.concatenate(scales, axis=1), w.merge) * (1 + M)


def posterior(M, x, w, level):
    """Eq. 4."""

    def mlp(x, w):
        return naive.pointwise(naive.gelu(naive.pointwise(x, w[0])), w[2])

    axes, size = naive.grid_axes(M), (1, 1, *naive.window(level, 3))
    spread = (M - M.min(axes, keepdims=True)) / (np.ptp(M, axes, keepdims=True) + EPSILON)
    mask = naive.sigmoid((spread - naive.sigmoid(w.threshold_logit)) / 0.05)
    reached, distance = ndimage.morphological_gradient(mask, size, mode="nearest"), 0
    for _ in range(8):
        distance += 1 - reached
        reached = ndimage.maximum_filter(reached, size, mode="nearest")
    prior = np.exp(-np.exp(w.log_falloff) * distance)
    Q = mlp(np.concatenate([M, x], axis=1) if w.features else M, w.query)
    likelihood = naive.sigmoid((Q * mlp(prior, w.key)).sum(1, keepdims=True) / np.exp(w.log_temperature))
    return prior * likelihood / ((prior * likelihood).max(axes, keepdims=True) + EPSILON)


def retain_and_enhance(P, w, retained):
    """Eq. 5 and 6."""
    return np.exp(w.log_retention) * (1 - P if retained == "background" else P), np.exp(w.log_enhancement) * P


def scan_paths(grid):
    """Every position in each cyclic order of the axes, and then in its reverse."""
    for first in range(len(grid)):
        path = sorted(np.ndindex(grid), key=lambda position, first=first: position[first:] + position[:first])
        yield from (path, path[::-1])


def directional_scan(u, P, w, level, retained="background"):
    R, E = retain_and_enhance(P, w.modulation, retained) if w.modulation else (0 * P, 0 * P)
    projections = np.split(w.coefficients.weight, 2 * level.dimensions)
    rank, states = -(-u.shape[1] // 16), w.log_decay.shape[-1]
    y = np.zeros_like(u)
    for k, path in enumerate(scan_paths(u.shape[2:])):
        for sample in range(len(u)):
            h = np.zeros((u.shape[1], states))
            for position in path:
                here = (sample, slice(None), *position)
                code, B, C = np.split(projections[k] @ u[here], [rank, rank + states])
                delta = naive.softplus(w.step_weight[k] @ code + w.step_bias[k])
                delta = delta * np.maximum(1 - R[here], 0.05)  # Eq. 7
                B = B * (1 + E[here])  # Eq. 8
                h = np.exp(-delta[:, None] * np.exp(w.log_decay[k])) * h + np.outer(delta * u[here], B)
                y[here] += h @ C + w.skip[k] * u[here]
    return y


def mamba_branch(x, P, w, level):
    x = naive.layer_norm(x, w.input_norm)
    u = naive.silu(naive.depthwise(naive.pointwise(x, w.to_scanned), w.filter, naive.window(level, 3)))
    y = naive.layer_norm(directional_scan(u, P, w.scan, level), w.output_norm)
    return naive.pointwise(y * naive.silu(naive.pointwise(x, w.to_gate)), w.output)


def basm(skip, decoded, w, level, allocate):
    decoded = naive.pointwise_norm_relu(decoded, w.project[0], w.project[1])
    x = naive.pointwise_norm_relu(np.concatenate([skip, decoded], axis=1), w.join[0], w.join[1])
    M, foreground = guidance_map(skip, decoded, w.guidance, level)
    local = sasf(x, M, w.sasf, level)
    P = posterior(M, local, w.mamba.scan.modulation.posterior, level)
    scanned = mamba_branch(x, P, w.mamba, level)
    shares = 0.5, 0.5
    if allocate:
        both = np.concatenate([scanned, local, M], axis=1)
        logits = [naive.pointwise(naive.relu(naive.pointwise(both, head[0])), head[2]) for head in w.allocation.heads]
        shares = naive.softmax(np.stack(logits) / np.exp(w.allocation.log_temperature), axis=0)
    boundary = special.logit(0.005 + 0.99 * P)
    return shares[0] * scanned + shares[1] * local + x, np.concatenate([foreground, boundary], axis=1)  # Eq. 9


def blobs(grid):
    """A guidance map that is smooth enough to have an inside, an outside and a contour."""
    return naive.sigmoid(3 * ndimage.gaussian_filter(features(1, grid, seed=2), 1.5, axes=range(2, 2 + len(grid))))


def with_long_steps(scan):
    """Fresh steps are so short that D·u would drown the state's part of the output."""
    with torch.no_grad():
        scan.step_bias += 4
    return scan


@each_geometry
def test_guidance_follows_equation_1(level, grid):
    layer, encoded, decoded = randomised(GuidanceMap(level, 6)), features(6, grid), features(6, grid, seed=1)
    expected = guidance_map(encoded, decoded, Weights(layer), level)
    for actual, wanted in zip(layer(tensor(encoded), tensor(decoded)), expected, strict=True):
        assert_matches(actual, wanted)


@each_geometry
def test_sasf_follows_equation_2(level, grid):
    layer, x, M = randomised(SASF(level, 6)), features(6, grid), blobs(grid)
    assert_matches(layer(tensor(x), tensor(M)), sasf(x, M, Weights(layer), level))


@each_geometry
@pytest.mark.parametrize("channels", [0, 3])
def test_posterior_follows_equation_4(level, grid, channels):
    layer, M = randomised(BoundaryPosterior(level, channels)), blobs([4 * size for size in grid])
    x = features(3, M.shape[2:])
    assert_matches(layer(tensor(M), tensor(x)), posterior(M, x, Weights(layer), level))


def test_posterior_marks_the_contour_and_not_the_inside():
    M = np.full((1, 1, 40, 40), 0.6)  # above ½ everywhere, as with any positive weights in Eq. 1
    M[..., 10:30, 10:30] = 0.8
    row = BoundaryPosterior(Level.isotropic(2))(tensor(M), None)[0, 0, 20]
    assert row[[9, 10, 29, 30]].min() > 0.9
    assert row[[0, 20, 39]].max() < 0.01


@given(arrays(bool, array_shapes(min_dims=2, max_dims=3, max_side=14)).filter(np.any))
def test_soft_distance_of_a_binary_mask_is_the_capped_chessboard_distance(mask):
    distance = soft_distance(Level.isotropic(mask.ndim), tensor(mask)[None, None])[0, 0]
    np.testing.assert_array_equal(distance, np.minimum(ndimage.distance_transform_cdt(~mask, "chessboard"), 8))


def test_soft_distance_stays_within_a_thick_slice():
    mask = np.zeros((2, 12, 13), bool)
    mask[0, 1, 2] = True
    distance = soft_distance(Level((1, 3, 3), (1, 1, 1)), tensor(mask)[None, None])[0, 0]
    np.testing.assert_array_equal(distance[0], np.minimum(ndimage.distance_transform_cdt(~mask[0], "chessboard"), 8))
    assert (distance[1] == 8).all()


@each_geometry
@pytest.mark.parametrize(
    ("retention", "retained"),
    [(0.8, "background"), (0.8, "boundary"), (3, "background"), (None, None)],
    ids=["paper", "retaining-boundaries", "floored", "unmodulated"],
)
def test_scan_follows_equations_5_to_8(level, grid, retention, retained):
    modulation = retention and BoundaryModulation(level, retention, 1.2, retained)
    scan = with_long_steps(randomised(DirectionalScan(level, 18, 3, modulation)))
    u, P = features(18, grid), blobs(grid)
    actual = scan(tensor(u).movedim(1, -1), tensor(P)).movedim(-1, 1)
    assert_matches(actual, directional_scan(u, P, Weights(scan), level, retained))


@each_geometry
@pytest.mark.parametrize("allocate", [True, False])
def test_basm_follows_equation_9(level, grid, allocate):
    scan = with_long_steps(DirectionalScan(level, 16, 4, BoundaryModulation(level, 0.8, 1.2, features=16)))
    block = randomised(BASM(level, 16, 5, scan, allocate=allocate))
    skip, decoded = features(16, grid), features(5, grid, seed=1)
    expected = basm(skip, decoded, Weights(block), level, allocate)
    for actual, wanted in zip(block(tensor(skip), tensor(decoded)), expected, strict=True):
        assert_matches(actual, wanted)
