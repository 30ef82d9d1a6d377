"""Serve the files that a retriever_config.yaml names. This is `memsearcher index serve --config`; see --help."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    arguments = ["index", "serve", f"--config={here / 'retriever_config.yaml'}", *sys.argv[1:]]
    os.execvp("bash", ["bash", str(here.parent / "run.sh"), sys.executable, "local,retriever", *arguments])
