"""Our resampling against nnU-Net's, on random grids."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tiny_models import describe

from nnunet_mamba.inference.export import Export
from nnunet_mamba.inference.model import Model
from nnunet_mamba.inference.spline import resample_cubic
from nnunet_mamba.inference.stock import use_fast_resampling

shapes = st.tuples(*[st.integers(1, 14)] * 3)
spacings = st.tuples(*[st.sampled_from([1.0, 1.5, 6.0])] * 3)


def tiny_model(fast):
    plans, dataset = describe()
    if fast:
        plans["configurations"]["tiny"] |= use_fast_resampling(plans["configurations"]["tiny"])
    manager = PlansManager(plans)
    return Model(manager, manager.get_configuration("tiny"), dataset, None)


@given(shapes, shapes, st.sampled_from([None, 0, 1, 2]))
def test_cubic_resampling_is_nnunets(shape, new_shape, thick_axis):
    data = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    expected = resample_data_or_seg(data, new_shape, axis=thick_axis, order=3, do_separate_z=thick_axis is not None)
    np.testing.assert_allclose(resample_cubic(data, new_shape, thick_axis), expected, atol=1e-5)


@pytest.mark.parametrize("fast", [False, True])
@given(shapes, shapes, spacings, spacings)
def test_slice_by_slice_export_is_nnunets(fast, shape, new_shape, spacing, new_spacing):
    model = tiny_model(fast)
    logits = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    expected = torch.as_tensor(model.configuration.resampling_fn_probabilities(logits, new_shape, spacing, new_spacing))
    labels, probabilities = np.full(new_shape, 9), np.full((4, *new_shape), np.nan)
    export = Export(model, shape, (spacing, new_spacing), labels, probabilities)
    for index, plane in enumerate(logits.unbind(1)):
        export.add(index, plane)
    np.testing.assert_allclose(probabilities, expected.softmax(0), atol=1e-5)
    np.testing.assert_array_equal(labels, probabilities.argmax(0))


@given(shapes, shapes, st.sampled_from([1.5, 6.0]))
def test_the_fast_stock_resampler_equals_the_planned_one_on_slices(shape, new_shape, thickness):
    logits = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    arguments = logits, (shape[0], *new_shape[1:]), (thickness, 1, 1), (thickness, 1.2, 1.2)
    planned, fast = (tiny_model(fast).configuration.resampling_fn_probabilities for fast in (False, True))
    assert fast.func.__module__ == "nnunetv2.preprocessing.resampling.resample_torch"
    np.testing.assert_allclose(fast(*arguments), planned(*arguments), atol=1e-5)


def test_a_resampler_of_the_users_choice_stays():
    configuration = describe()[0]["configurations"]["tiny"]
    configuration["resampling_fn_probabilities_kwargs"]["order_z"] = 1
    assert use_fast_resampling(configuration) == {}
