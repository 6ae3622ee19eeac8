import pytest
import torch
from small_networks import each_network

from nnunet_mamba.networks import CSMUNet, EViMNet


def millions(kind, size="paper", **options):
    with torch.device("meta"):
        return sum(p.numel() for p in kind(3, 9, (224, 224), size, **options).parameters()) / 1e6


@pytest.mark.parametrize(
    ("kind", "options", "published"),
    [(EViMNet, {}, 138.53), (CSMUNet, {}, 52.22), (CSMUNet, {"basm": False, "cmsa": False}, 32.66)],
)
def test_paper_size_has_the_published_number_of_parameters(kind, options, published):
    assert millions(kind, **options) == pytest.approx(published, rel=0.02)


@each_network
def test_small_is_under_three_million(kind):
    assert millions(kind, "small") < 3


@each_network
@pytest.mark.parametrize("size", ["paper", "small"])
def test_the_convolutional_control_is_of_about_equal_size(kind, size):
    assert millions(kind, size, state_space=False) == pytest.approx(millions(kind, size), rel=0.03)
