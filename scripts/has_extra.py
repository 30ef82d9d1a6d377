"""Exit with 0 if this Python has what the arguments name, in versions that fit pyproject.toml.

An argument is one package, or `memsearcher[EXTRAS]` for all that the project needs with those extras.
"""

import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:  # Our dependencies bring it, so they are not here either.
    sys.exit(1)

PROJECT = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DECLARED = {Requirement(line).name: line for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines}
SUBSTITUTES = {"faiss-cpu": "faiss-gpu"}


def satisfied(text: str) -> bool:
    requirement = Requirement(DECLARED.get(text, text))
    if requirement.name == PROJECT["name"]:
        of_extras = [line for extra in requirement.extras for line in EXTRAS[extra]]
        return all(map(satisfied, [*PROJECT["dependencies"], *of_extras]))
    for name in (requirement.name, SUBSTITUTES.get(requirement.name, requirement.name)):
        try:
            return requirement.specifier.contains(version(name), prereleases=True)
        except PackageNotFoundError:
            continue
    return False


if __name__ == "__main__":
    sys.exit(not all(map(satisfied, sys.argv[1:])))
