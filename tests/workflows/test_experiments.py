"""Every shipped configuration, at small size so that each can take a real step."""

import functools
import itertools
import json

import pytest
import torch
from tiny_models import configuration

from nnunet_mamba.io.folders import shipped_folder
from nnunet_mamba.losses import DeepSupervision, SegmentationLoss
from nnunet_mamba.planning.shared_data import resolved
from nnunet_mamba.settings import Settings, build_network, chosen_settings
from nnunet_mamba.settings.plans import for_network
from nnunet_mamba.training.guard import GuardedStep
from nnunet_mamba.training.optimization import make_optimizer

FILES = {path.stem: json.loads(path.read_text())["configurations"] for path in shipped_folder("plans").glob("*.json")}
RECIPES, PAPER_RECIPE = FILES.pop("cpu"), FILES.pop("paper_cpu")  # these serve both networks


def built(file, name, **overrides):
    planned = configuration()
    planned["architecture"]["arch_kwargs"] |= {"strides": [[1, 1]] + [[2, 2]] * 5, "kernel_sizes": [[3, 3]] * 6}
    plans = {"plans_name": "plans", "configurations": {"2d": planned} | FILES[file]}
    chosen = chosen_settings(plans, name)
    settings = Settings.resolve(chosen["network"], chosen | overrides)
    return settings, build_network(settings, resolved(plans, name), 1, 4, deep_supervision=True)


def recipe_settings(name, network):
    plans = {"plans_name": "plans", "configurations": {"2d": configuration()} | RECIPES | PAPER_RECIPE}
    return Settings.resolve(network, for_network(chosen_settings(plans, name), network))


def losses_of_two_steps(file, name):
    torch.manual_seed(0)
    image, target = torch.randn(2, 1, 64, 64), torch.randint(4, (2, 1, 64, 64))
    settings, network = built(file, name, size="small")
    loss = DeepSupervision(SegmentationLoss(settings.overlap_loss, settings.overlap_weight))
    step = GuardedStep(network, make_optimizer(network, settings.optimizer, 1e-3, 0), None)

    def compute_loss():
        logits, foreground = network(image, with_foreground=True)
        return loss(logits, target, foreground)

    losses = step(compute_loss), step(compute_loss)
    assert None not in losses
    assert [key for key, parameter in network.named_parameters() if parameter.grad is None] == []
    return losses


@functools.cache
def parameters(file, name):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in built(file, name)[1].parameters())


@pytest.mark.parametrize("file", sorted(FILES))
def test_each_row_builds_trains_and_differs_from_the_others_of_its_table(file):
    assert all(parameters(file, name) > 1e6 for name in FILES[file])
    rows = {name: losses_of_two_steps(file, name) for name in FILES[file] if "_paper_" not in name}
    assert [pair for pair in itertools.combinations(rows, 2) if rows[pair[0]] == rows[pair[1]]] == []


@pytest.mark.parametrize("name", [name for name in FILES["controls"] if name.endswith("_control")])
def test_a_control_has_about_its_networks_size(name):
    expected = parameters("controls", name.replace("_control", "_mamba"))
    assert parameters("controls", name) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("network", ["evim", "csmunet"])
def test_each_cpu_recipe_is_as_much_longer_as_its_name_says(network):
    steps_a_minute = []
    for name in RECIPES:
        settings = recipe_settings(name, network)
        steps_a_minute.append(settings.epochs * settings.iterations_per_epoch / int(name[4:-3]))
    assert max(steps_a_minute) < 1.3 * min(steps_a_minute)


@pytest.mark.parametrize("network, optimizer, rate", [("evim", "sgd", 0.01), ("csmunet", "adamw", 1e-4)])
def test_the_paper_size_recipe_keeps_each_papers_optimiser(network, optimizer, rate):
    settings = recipe_settings("paper_cpu", network)
    assert (settings.size, settings.optimizer, settings.learning_rate) == ("paper", optimizer, rate)


def test_no_two_files_share_a_name():
    names = [name for configurations in (*FILES.values(), RECIPES, PAPER_RECIPE) for name in configurations]
    assert len(names) == len(set(names))
