import pytest

from nnunet_mamba.errors import UserError
from nnunet_mamba.settings import Settings, chosen_settings
from nnunet_mamba.settings.plans import for_network


def test_defaults_are_the_papers_recipes():
    evim, csmunet = (Settings.resolve(network, {}) for network in ("evim", "csmunet"))
    assert (evim.optimizer, evim.learning_rate, evim.weight_decay, evim.schedule) == ("sgd", 0.01, 1e-4, "polynomial")
    assert (evim.overlap_loss, evim.overlap_weight, evim.options.supervised_outputs) == ("jaccard", 0.6, 1)
    assert (csmunet.optimizer, csmunet.learning_rate, csmunet.schedule) == ("adamw", 1e-4, "cosine")
    assert (csmunet.overlap_loss, csmunet.options.supervised_outputs) == ("dice", 5)
    assert (evim.size, evim.epochs, evim.iterations_per_epoch, evim.memory_gb) == ("paper", 1000, 250, 8)


@pytest.mark.parametrize("network", ["evim", "csmunet"])
def test_a_choice_beats_the_sizes_preset_and_a_resolved_block_resolves_to_itself(network):
    settings = Settings.resolve(network, {"size": "small", "learning_rate": 0.5, network: {"states": 4}})
    assert (settings.optimizer, settings.learning_rate, settings.options.states) == ("muon", 0.5, 4)
    assert settings.options.encoder_widths[0] == 16
    assert Settings.resolve(network, settings.as_block()).as_block() == settings.as_block()


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"batchsize": 2}, "Unknown setting batchsize. Did you mean batch_size?"),
        ({"slot": "da"}, "Did you mean evim.slot?"),
        ({"evim": {"slots": "da"}}, "Unknown setting evim.slots"),
        ({"size": "tiny"}, 'size is "tiny"'),
        ({"epochs": "10"}, 'epochs is "10"'),
        ({"epochs": 0}, "epochs is 0"),
        ({"learning_rate": float("nan")}, "learning_rate is NaN"),
        ({"evim": {"states": 0}}, "evim.states must be positive"),
        ({"network": "csmunet"}, "use nnUNetTrainerCSMUNet"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(chosen, message):
    with pytest.raises(UserError) as refusal:
        Settings.resolve("evim", chosen)
    assert message in str(refusal.value)


def plans(**configurations):
    return {"plans_name": "plans", "configurations": configurations}


def test_settings_merge_key_by_key_and_a_childs_stock_keys_count_as_chosen():
    family = plans(
        root={"batch_size": 50, "nnunet_mamba": {"epochs": 1, "seed": 1, "evim": {"slot": "da", "mewb": False}}},
        child={"inherits_from": "root", "patch_size": [8, 8], "nnunet_mamba": {"seed": 2, "evim": {"slot": "lpa"}}},
        grandchild={"inherits_from": "child", "batch_size": 3},
    )
    expected = {"epochs": 1, "seed": 2, "evim": {"slot": "lpa", "mewb": False}, "patch_size": [8, 8]}
    assert chosen_settings(family, "child") == expected
    assert chosen_settings(family, "grandchild") == expected | {"batch_size": 3}


def test_a_setting_may_have_a_value_for_each_network():
    chosen = {"epochs": {"evim": 3, "csmunet": 2}, "evim": {"slot": "da"}}
    assert for_network(chosen, "evim") == {"epochs": 3, "evim": {"slot": "da"}}
    assert for_network(chosen, "csmunet")["epochs"] == 2
    with pytest.raises(UserError, match="The setting epochs is"):
        Settings.resolve("evim", for_network({"epochs": {"evim": 3}}, "evim"))


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"inherits_from": "a"}, "inherits from itself"),
        ({"inherits_from": "b"}, "has no configuration b"),
        ({"nnunet-mamba": {}}, "Did you mean nnunet_mamba"),
        ({"nnunet_mamba": "small"}, "must be an object"),
    ],
)
def test_a_malformed_configuration_is_refused(own, message):
    with pytest.raises(UserError, match=message):
        chosen_settings(plans(a=own), "a")
