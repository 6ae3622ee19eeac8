import pytest
from tiny_models import write_model

from nnunet_mamba.cli import main
from nnunet_mamba.settings import FORMAT


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A 2D model of one channel, trained on LPS scans without mirroring. Tests must not change it."""
    plans = {"nnunet_mamba": {"format": FORMAT, "orientation": "LPS"}}
    return write_model(tmp_path_factory.mktemp("model"), mirror_axes=None, plans=plans)


@pytest.fixture
def predict(tmp_path):
    """Runs the command from tmp_path/in to tmp_path/out, and returns its exit status."""

    def run(model, *flags):
        folders = ["-i", tmp_path / "in", "-o", tmp_path / "out", "-m", model]
        return main(["predict", *map(str, [*folders, "-device", "cpu", "--float32", *flags])])

    return run
