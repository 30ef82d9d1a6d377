"""Make the paper's training file. This is `memsearcher data prepare`; see --help."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    helper = Path(__file__).resolve().parents[1] / "scripts/run.sh"
    os.execvp("bash", ["bash", str(helper), sys.executable, "", "data", "prepare", *sys.argv[1:]])
