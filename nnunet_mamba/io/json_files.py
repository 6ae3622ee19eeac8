"""JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from nnunet_mamba.errors import UserError
from nnunet_mamba.io.atomic import atomic_path


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")
