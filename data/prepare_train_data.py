"""Make the paper's training file. This is `memsearcher data prepare`; see --help."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # Through the shell scripts' helper, so that any Python will do to start it.
    helper = Path(__file__).resolve().parents[1] / "scripts/environment.sh"
    script = 'source "$0" && use_environment "" requirements.txt && exec "$PYTHON" -m memsearcher data prepare "$@"'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.execvpe("bash", ["bash", "-euc", script, str(helper), *sys.argv[1:]], os.environ | {"PATH": path})
