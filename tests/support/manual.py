"""The code blocks of the manual. docs/testing.md says which of them are run."""

import re

from support.commands import ROOT

README = ROOT / "README.md"
PAGES = [README, *(ROOT / link for link in re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.MULTILINE))]


def blocks(page):
    """Each block's first line after its fence, such as "bash" or "bash gpu", and its code."""
    return re.findall(r"^```([\w ]+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(code):
    return [line for line in code.replace("\\\n", "").splitlines() if line.strip() and not line.startswith("#")]
