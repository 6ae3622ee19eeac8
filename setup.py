"""Put the discovery hook beside the package. Metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "_nnunet_mamba_hook"


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes its files from install_lib. The hook is copied there too, so that Python still
        # starts quietly after the checkout has moved.
        target = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        self.copy_file("nnunet_mamba/discovery.py", str(target / f"{HOOK}.py"))
        (target / f"{HOOK}.pth").write_text(f"import {HOOK}; {HOOK}.install()\n")


setup(cmdclass={"build_py": BuildWithHook})
