"""Whether this machine's GPUs can be used, and if not, why. The calling process never initialises CUDA."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from memsearcher.inference import cuda_probe
from memsearcher.inference.local import GET_GPU_PACKAGES
from memsearcher.utils.errors import UserError

_OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version, from its release notes.
_PROBE_SECONDS = 300  # Importing torch from a cold network disk can take minutes.


class Card(NamedTuple):
    name: str
    gb: float


def expects_gpus() -> bool:
    """Whether an NVIDIA driver is installed and the cards are not hidden, whatever torch makes of them."""
    return bool(shutil.which("nvidia-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def ask_driver(field: str) -> list[str]:
    """A field of nvidia-smi for each card, or nothing if it does not answer."""
    try:
        command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def usable_cards(for_vllm: bool) -> list[Card]:
    """The visible cards, once a kernel has run on one."""
    found = _probe(for_vllm)
    if "error" in found and found["stage"] != "triton":
        raise UserError(_explain(found))
    if for_vllm:
        check_compiler()
    if "error" in found:
        raise UserError(
            f"Triton, which vLLM needs, cannot start ({found['error']}). If it does not find libcuda.so.1, "
            f"run ldconfig or set TRITON_LIBCUDA_PATH to its folder. If it is not installed: {GET_GPU_PACKAGES}"
        )
    return [Card(*card) for card in found["cards"]]


def check_compiler() -> None:
    """vLLM's kernels are Triton's, which builds a Python extension with the compiler and headers looked for here."""
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    install = "Install one (on Debian or Ubuntu, `apt install build-essential`), or set CC to its path."
    if not compiler:
        missing = f"CC={os.environ['CC']} is no program" if "CC" in os.environ else "neither gcc nor clang is on PATH"
        raise UserError(f"vLLM needs a C compiler, and {missing}. {install}")
    if not Path(headers := sysconfig.get_path("include"), "Python.h").is_file():
        raise UserError(
            f"vLLM needs Python's headers, and {headers} has no Python.h. "
            f"Install them (on Debian or Ubuntu, `apt install python{sysconfig.get_python_version()}-dev`)."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.c").write_text("#include <Python.h>\n")
        command = [compiler, "trial.c", "-shared", "-fPIC", f"-I{headers}", "-o", "trial.so"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if built.returncode:
        cause = next((line for line in built.stderr.splitlines() if "error" in line), f"status {built.returncode}")
        raise UserError(f"vLLM needs a C compiler that works, and {compiler} fails ({cause!r:.200}). {install}")


def _probe(with_triton: bool) -> dict[str, Any]:
    command = [sys.executable, "-P", cuda_probe.__file__, *["triton"] * with_triton]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"stage": "process", "error": f"it did not answer in {_PROBE_SECONDS} seconds"}
    if done.returncode:
        return {"stage": "process", "error": f"a process that tried it ended with status {done.returncode}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _explain(found: dict[str, Any]) -> str:
    if found["stage"] == "torch":
        return f"torch cannot be imported ({found['error']}). {GET_GPU_PACKAGES}"
    if found["stage"] == "cuda" and not (found["cuda"] or found["hip"]):
        return f"torch {found['torch']} is a CPU build, so it cannot use this machine's GPUs. {GET_GPU_PACKAGES}"
    driver, cuda = "".join(ask_driver("driver_version")[:1]), found.get("cuda") or ""
    major, needed = driver.partition(".")[0], _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
    if major.isdecimal() and int(major) < needed:
        return (
            f"The NVIDIA driver is {driver}, and torch {found['torch']} is built for CUDA {cuda}, which needs {needed} "
            f"or later. Upgrade the driver. On data-centre cards you can instead install NVIDIA's package "
            f"cuda-compat-{cuda.replace('.', '-')}, and put its folder on LD_LIBRARY_PATH."
        )
    return (
        f"CUDA cannot be used ({found['error']}). Check that `nvidia-smi` lists free cards, and that "
        "CUDA_VISIBLE_DEVICES names them. A container needs `--gpus all`, a changed driver needs a reboot, "
        "and cards on an NVSwitch need nvidia-fabricmanager."
    )
