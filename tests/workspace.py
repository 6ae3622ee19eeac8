"""nnU-Net's three folders around a tiny phantom dataset."""

import json
import signal

import torch
from commands import Command

DATASET = "Dataset999_SyntheticPhantom"
EVIM, CSMUNET = TRAINERS = "nnUNetTrainerEViM", "nnUNetTrainerCSMUNet"
QUICK = {
    "size": "small",
    "epochs": 2,
    "iterations_per_epoch": 2,
    "batch_size": 2,
    "patch_size": [32, 32],
    "mirroring": "training",
    "precision": "fp32",
    "seed": 1,
}


class Workspace:
    def __init__(self, root):
        self.root = root
        self.variables = {name: root / name for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        self.raw, self.preprocessed, self.results = (folder / DATASET for folder in self.variables.values())
        self.started = []

    def run(self, *words, **variables):
        self.started.append(Command(*words, **self.variables | variables))
        return self.started[-1]

    def close(self):
        for command in self.started:
            if command.process.is_alive():
                command.signal_group(signal.SIGKILL)

    def configure(self, name="quick", parent="2d", plans="nnUNetPlans", **settings):
        block = {key: value for key, value in (QUICK | settings).items() if value is not None}
        with_block = {"inherits_from": parent, "nnunet_mamba": block}
        edit_json(self.preprocessed / f"{plans}.json", lambda plans: plans["configurations"].update({name: with_block}))

    def train(self, *flags, fold=0, trainer=EVIM, configuration="quick", **variables):
        words = 999, configuration, fold, "-tr", trainer, "-device", "cpu", *flags
        return self.run("nnUNetv2_train", *words, **variables)

    def model(self, trainer=EVIM, configuration="quick", plans="nnUNetPlans"):
        return self.results / f"{trainer}__{plans}__{configuration}"

    def checkpoint(self, kind="final", fold=0, **model):
        return torch.load(self.model(**model) / f"fold_{fold}" / f"checkpoint_{kind}.pth", weights_only=True)

    def split(self, fold=0):
        return read_json(self.preprocessed / "splits_final.json")[fold]


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, change):
    content = read_json(path)
    change(content)
    path.write_text(json.dumps(content))


def contents(folder):
    """Every file but the locks and the logs."""
    files = (path for path in folder.rglob("*") if not path.name.startswith((".lock", "training_log")))
    return {path.relative_to(folder): path.read_bytes() for path in files if path.is_file()}


def same_weights(first, second):
    return all(map(torch.equal, first["network_weights"].values(), second["network_weights"].values()))
