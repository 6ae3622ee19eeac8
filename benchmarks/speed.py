"""Run the scan's race and the training step's, with this command's arguments: --device cpu or --device cuda."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    for script in ("scan.py", "step.py"):
        if status := subprocess.call([sys.executable, Path(__file__).with_name(script), *sys.argv[1:]]):
            sys.exit(status)
