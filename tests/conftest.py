import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Tests run side by side, and torch's threads stall each other on busy cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"real data is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def preprocessed_phantom(tmp_path_factory):
    """Made once, through the stock command, and shared between pytest's workers."""
    from workspace import Workspace

    from nnunet_mamba.datasets import write_dataset
    from nnunet_mamba.datasets.phantom import phantom_dataset

    base = tmp_path_factory.getbasetemp()
    space = Workspace((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "phantom")
    with FileLock(space.root.with_suffix(".lock")):
        if not space.root.exists():
            write_dataset(phantom_dataset(10, (4, 40, 48)), 999, raw_folder=space.raw.parent)
            space.run("nnUNetv2_plan_and_preprocess", "-d", 999, "-c", "2d", "-np", 1, "-npfp", 1).succeeds()
            space.configure()
    return space.root


@pytest.fixture
def workspace(preprocessed_phantom, tmp_path):
    from workspace import Workspace

    space = Workspace(shutil.copytree(preprocessed_phantom, tmp_path / "work space"))
    yield space
    space.close()
    shutil.rmtree(space.root)  # checkpoints add up
