"""The one config system: Hydra composes the files in `configs/`, and pydantic checks the result against dataclasses."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from memsearcher.utils.errors import UserError

T = TypeVar("T")

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # Or a checkout's.


def compose_settings(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`configs/NAME.yaml` with the overrides applied and every reference resolved."""
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed = compose(name, list(overrides))
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        raise UserError(f"There is no {group} '{choice}'. Choose one of: {', '.join(choices(group))}.") from None
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read the setting {error.override}. Write key=value, and give a value that holds signs such as "
            """= , ( ) or non-ASCII letters its own quotes: "key='value'"."""
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        if unknown := re.match(r"Could not override '(.+?)'", str(error)):
            raise UserError(_unknown_key(unknown[1])) from None
        cause = " ".join(str(error.__cause__ or error).splitlines()[:2])
        raise UserError(f"Bad setting: {cause}. {CONFIGS / 'train.yaml'} explains every key.") from None
    return dict(values)


def validate(kind: type[T], values: Any, source: str = "Bad setting") -> T:
    try:
        return TypeAdapter(kind).validate_python(values, extra="forbid")
    except ValidationError as error:
        raise UserError(f"{source}: {'; '.join(map(_describe, error.errors()))}.") from None


def choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as `(dotted.key, value)`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _unknown_key(key: str) -> str:
    known = [name for name, _ in flatten(yaml.safe_load((CONFIGS / "train.yaml").read_bytes()))]
    known += ["recipe", "agent", "preset"]
    known += [f"protocol.{name}" for name in yaml.safe_load((CONFIGS / "protocol/default.yaml").read_bytes())]
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    near = same_name or difflib.get_close_matches(key, known, n=1)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return f"There is no setting '{key}'.{hint} {CONFIGS / 'train.yaml'} lists them all."


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        return ".".join(filter(None, [key, str(problem["ctx"]["error"])]))
    if problem["type"] == "unexpected_keyword_argument":
        return f"there is no key {key}"
    return f"{key} is missing" if problem["type"] == "missing" else f"{key} is {problem['input']!r} ({problem['msg']})"
