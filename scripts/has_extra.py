"""Exit with 0 if this Python has all that the named extras of pyproject.toml need, in versions that fit."""

import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:  # Our dependencies bring it, so they are not here either.
    sys.exit(1)

PROJECT = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())["project"]
SUBSTITUTES = {"faiss-cpu": "faiss-gpu"}


def satisfied(text: str) -> bool:
    requirement = Requirement(text)
    if requirement.name == PROJECT["name"]:
        return all(satisfied(line) for extra in requirement.extras for line in PROJECT["optional-dependencies"][extra])
    for name in (requirement.name, SUBSTITUTES.get(requirement.name, requirement.name)):
        try:
            return requirement.specifier.contains(version(name), prereleases=True)
        except PackageNotFoundError:
            continue
    return False


if __name__ == "__main__":
    sys.exit(not all(map(satisfied, [*PROJECT["dependencies"], f"{PROJECT['name']}[{sys.argv[1]}]"])))
