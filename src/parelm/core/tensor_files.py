"""Writing safetensors files."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """With the permissions of any other new file, and an OSError if the disk is full."""
    path.touch()
    permissions = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path} ({error})") from error
    path.chmod(permissions)  # The library leaves it readable by its owner alone.
