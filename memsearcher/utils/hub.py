"""From a model's name to a local folder. Everything past this point reads folders only."""

import hashlib
import logging
import re
from pathlib import Path

from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


def model_folder(name: str) -> Path:
    """`name` if it is a folder, or else that Hugging Face model, downloaded if it is not in the cache."""
    path = Path(name).expanduser()
    if not path.is_dir():
        path = _download(name, [*_SMALL_FILES, "*.safetensors"])
    if not (path / "config.json").is_file():
        raise UserError(
            f"{path} has no config.json, so it is not a Hugging Face model. "
            "For a training run, merge it with `memsearcher merge RUN` and name RUN/global_step_N."
        )
    if not any(path.glob("*.safetensors")):
        raise UserError(f"{path} has no safetensors weights. Give a complete Hugging Face model folder.")
    return path.resolve()


def tokenizer_folder(name: str) -> Path:
    """Like `model_folder`, without the weights."""
    path = Path(name).expanduser()
    return (path if path.is_dir() else _download(name, _SMALL_FILES)).resolve()


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def weights_fingerprint(folder: Path) -> str:
    """Tells one model's weights from another's by a sample of their bytes, without reading gigabytes."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for part in range(256):
                file.seek(path.stat().st_size * part // 256)
                digest.update(file.read(16_384))
    return digest.hexdigest()[:16]


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def _download(name: str, patterns: list[str]) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist. Give an existing folder or a Hugging Face name.")
    from huggingface_hub import snapshot_download

    log.info("Fetching %s, unless it is cached", name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's errors share no base class, and all mean the same to the user.
        raise UserError(
            f"{name} is not a folder, and could not be fetched from Hugging Face ({first_line(error)}). "
            "Check the name and the network, or download the model and give its folder."
        ) from error
