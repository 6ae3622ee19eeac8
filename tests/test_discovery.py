"""A wheel of this checkout, in an environment that borrows every dependency from the running one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

SEARCH = """
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
import sys
print(find("nnUNetTrainer_5epochs").__name__, "nnunet_mamba" in sys.modules)
print(find("nnUNetTrainerEViM_7epochs").overrides["epochs"], sys.modules["nnunet_mamba"].__file__)
"""
SCAN = "import torch, nnunet_mamba.ops as ops; x = torch.ones(1, 1, 1); ops.selective_scan(x, x, -x[0], x, x)"


def run(*words, **variables):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("build") / "source"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests", "nnunet-mamba-demo")
    shutil.copytree(Path(__file__).parents[1], source, ignore=litter)
    run(sys.executable, "-P", "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next((source / "dist").glob("*.whl"))


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files do not run
    return Path(sysconfig.get_path("scripts", vars={"base": tmp_path}), "python"), packages


def pip(python, *words):
    run(python, "-P", "-m", "pip", "--disable-pip-version-check", *words)


def install(python, wheel):
    pip(python, "install", "--no-deps", "--no-index", "--no-compile", "-I", "--ignore-requires-python", wheel)


def test_nnunet_finds_the_trainers_and_uninstalling_leaves_nothing(wheel, environment, tmp_path):
    python, packages = environment
    install(python, wheel)
    *_, stock, ours = run(python, "-P", "-c", SEARCH).splitlines()
    assert stock == "nnUNetTrainer_5epochs False"
    assert ours == f"7 {packages / 'nnunet_mamba' / '__init__.py'}"
    assert (packages / "nnunet_mamba" / "plans" / "evim_acdc.json").exists()
    run(python, "-P", "-c", SCAN, XDG_CACHE_HOME=str(tmp_path / "cache"), NUMBA_OPT="0")  # it caches its kernel
    pip(python, "uninstall", "-y", "nnunet-mamba")
    assert [path.name for path in packages.rglob("*") if path.is_file()] == ["dependencies.pth"]


def test_without_the_hook_the_shipped_folder_serves_as_nnunet_exttrainer(wheel, environment):
    python, packages = environment
    install(python, wheel)
    (packages / "_nnunet_mamba_hook.pth").unlink()
    search = SEARCH + "print(find('nnUNetTrainerEViMTversky').overrides['overlap_loss'])"
    output = run(python, "-P", "-c", search, nnUNet_extTrainer=str(packages / "nnunet_mamba" / "trainers"))
    assert f"7 {packages / 'nnunet_mamba' / '__init__.py'}" in output
    assert output.splitlines()[-1] == "tversky"
