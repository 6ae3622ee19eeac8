"""Pins what stored models rely on. If this fails, they no longer open as they did: raise FORMAT and migrate them.

Run this file to write the pins of a new format. Never rewrite those of a released one.
"""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from nnunet_mamba.settings import FORMAT, KEY, build_network, stored_settings
from nnunet_mamba.training.run_plans import differences

PLANNED = {
    2: {"patch_size": [64, 96], "strides": [[1, 1]] + [[2, 2]] * 5, "kernel_sizes": [[3, 3]] * 6},
    3: {
        "patch_size": [6, 32, 48],
        "strides": [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2], [1, 2, 2]],
        "kernel_sizes": [[1, 3, 3]] * 2 + [[3, 3, 3]] * 3,
    },
}
MODELS = [f"{network} {variant}" for network in ("evim", "csmunet") for variant in ("paper 2", "small 2", "small 3")]


def seeded(name, shape):
    """By name, so that neither the order of construction nor torch's generator matters."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()


def pins(version):
    return Path(__file__).with_name(f"format_{version}.json")


def describe(model, block=None, version=FORMAT):
    name, size, dimensions = model.split()
    planned = PLANNED[int(dimensions)]
    settings = stored_settings(name, {KEY: {"format": version}}, {KEY: block or {"size": size}})
    patch = planned["patch_size"]
    configuration = {"patch_size": patch, "spacing": [1] * len(patch), "architecture": {"arch_kwargs": planned}}
    network = build_network(settings, configuration, 2, 3).eval()
    shapes = {}
    for key, tensor in sorted(network.state_dict().items()):
        shapes.setdefault(key.partition(".")[0], []).append(f"{key} {list(tensor.shape)}")
        noise = seeded(key, tensor.shape)
        if tensor.ndim > 1:
            tensor.copy_(noise * (3 / tensor[0].numel()) ** 0.5)
        else:
            tensor.copy_(noise / 4 + key.endswith(("weight", "running_var")))
    with torch.no_grad():
        logits = network(seeded("image", (1, 2, *patch))).flatten()
    return {
        "settings": settings.as_block(),
        "tensors": {part: hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16] for part, lines in shapes.items()},
        "logits": [float(f"{logit:.6g}") for logit in logits[:: len(logits) // 23].tolist()],
    }


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_model_keeps_its_settings_tensors_and_output(model, version):
    pinned = json.loads(pins(version).read_text())[model]
    found = describe(model, pinned["settings"], version)
    assert differences(pinned["settings"], found["settings"]) == []
    assert version < FORMAT or found["settings"] == pinned["settings"]
    assert found["tensors"] == pinned["tensors"]
    assert found["logits"] == pytest.approx(pinned["logits"], abs=1e-3 * np.std(pinned["logits"]))


if __name__ == "__main__":
    lines = (f"  {json.dumps(model)}: {json.dumps(describe(model))}" for model in MODELS)
    pins(FORMAT).write_text("{\n" + ",\n".join(lines) + "\n}\n")
