import itertools
import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.profiler import profile

from nnunet_mamba.errors import UserError
from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.planning.fitting import fit
from nnunet_mamba.planning.memory import GB, StepMemory, trace_step
from nnunet_mamba.settings import Settings, build_network
from nnunet_mamba.training.guard import GuardedStep
from nnunet_mamba.training.optimization import make_optimizer


def planned(patch, batch=12):
    topology = {"strides": [[1] * len(patch)] + [[2] * len(patch)] * 5, "kernel_sizes": [[3] * len(patch)] * 6}
    return {"patch_size": patch, "batch_size": batch, "spacing": patch, "architecture": {"arch_kwargs": topology}}


def measured_peak(settings, patch, batch, classes, sixteen_bit):
    """From the allocator's own record of real steps. The second has the optimiser's moments."""
    with profile(profile_memory=True) as record:
        network = build_network(settings, planned(patch), 1, classes, deep_supervision=True)
        step = GuardedStep(network, make_optimizer(network, settings.optimizer, 1e-3, 0), None)
        image, target = torch.randn(batch, 1, *patch), torch.randint(classes, (batch, 1, *patch), dtype=torch.int16)

        def compute_loss():
            with torch.autocast("cpu", torch.bfloat16, enabled=sixteen_bit):
                logits, foreground = network(image, with_foreground=True)
                return DeepSupervision(SegmentationLoss())(logits, target, foreground)

        step(compute_loss), step(compute_loss)
    events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("network", ["evim", "csmunet"])
@pytest.mark.parametrize(("patch", "batch", "sixteen_bit"), [([96, 128], 4, True), ([32, 32, 48], 2, False)])
def test_the_estimate_is_within_a_fifth_of_a_real_step(network, patch, batch, sixteen_bit):
    settings = Settings.resolve(network, {"size": "small"})
    estimate = trace_step(settings, planned(patch), 1, 5, sixteen_bit=sixteen_bit).peak(batch, patch)
    assert estimate == pytest.approx(measured_peak(settings, patch, batch, 5, sixteen_bit), rel=0.2)


@given(st.floats(1, 80), st.integers(100, 8000), st.sampled_from([[512, 512], [256, 224], [128, 160, 192]]))
def test_what_is_fitted_is_within_the_budget_and_no_smaller_than_need_be(budget, per_voxel, patch):
    memory = StepMemory(GB // 4, GB // 8, per_voxel, shared=0.3)
    assume(memory.peak(2, [64] * len(patch)) < 0.85 * budget * GB)
    fitted = fit(Settings(memory_gb=budget), planned(patch), memory)
    assert memory.peak(fitted.batch_size, fitted.patch_size) <= 0.85 * budget * GB
    assert 2 <= fitted.batch_size <= 12
    assert fitted.batch_size == 12 or memory.peak(fitted.batch_size + 1, fitted.patch_size) > 0.85 * budget * GB
    assert list(fitted.patch_size) == patch or memory.peak(2, patch) > 0.85 * budget * GB
    assert math.gcd(32, *fitted.patch_size) == 32


def test_the_users_sizes_stand_and_more_devices_hold_a_larger_batch():
    memory, plan = StepMemory(GB, GB, 5000), planned([512, 512])
    assert fit(Settings(batch_size=40, patch_size=(512, 512)), plan, memory).batch_size == 40
    assert [fit(Settings(), plan, memory, ranks).batch_size for ranks in (1, 2, 4)] == [4, 8, 12]


def test_a_hopeless_budget_is_refused():
    with pytest.raises(UserError, match=r"memory_gb is 1, but this network needs 2\.35 GB"):
        fit(Settings(memory_gb=1), planned([512, 512]), StepMemory(GB, GB, 5000))
