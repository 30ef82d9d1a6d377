"""Which environment each script chooses, in a copy of the scripts where nvidia-smi, pip and the programs stand in."""

import json
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
from pathlib import Path

import packaging
import pytest
from packaging.requirements import Requirement
from support.commands import ROOT, Result, free_port

PRINTS_HOW_IT_RAN = """
import json, os, sys
ran = {"prefix": sys.prefix, "path": os.environ["PATH"].split(":"), "arguments": sys.argv[1:]}
print(json.dumps(ran | {"device": os.environ.get("MEMSEARCHER_TEST_DEVICE")}))
"""
# It notes its arguments. With a file named `hold`, it says that it has begun, and waits for its input to end.
PIP = f"""
import os, pathlib, sys, sysconfig
if sys.argv[1] == "install":
    with open(pathlib.Path(__file__).with_name("installs"), "a") as file:
        print(pathlib.Path(sys.prefix).name, *(os.path.basename(word) for word in sys.argv[2:]), file=file)
    if os.path.exists("hold"):
        pathlib.Path("hold").write_text("begun")
        sys.stdin.read()
    if "sglang" in sys.argv[3]:
        (package := pathlib.Path(sysconfig.get_path("purelib"), "sglang")).mkdir(exist_ok=True)
        (package / "launch_server.py").write_text({PRINTS_HOW_IT_RAN!r})
    sys.exit(os.path.exists("offline"))
"""
NVIDIA_SMI = """case "$*" in
-L) echo "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)" ;;
--query-gpu=driver_version*) printf '%s\\n' "$DRIVER" "$DRIVER" ;;
*) echo "| NVIDIA-SMI $DRIVER    Driver Version: $DRIVER    CUDA Version: $CUDA |" ;;
esac"""
RETRIEVER = "python scripts/serving/retriever_serving.py"
SGLANG = "MODEL_PATH=org/model bash launch_server.sh"
NEED_A_GPU = {
    "bash train.sh": "gpu",
    "bash train.sh doctor": "gpu",
    "bash train.sh recipe=demo device=cuda sampler.engine=vllm": "gpu",
    "SGL_REMOTE_URL=org/model bash eval.sh": "gpu",
    "bash eval.sh --model org/model": "gpu",
    f"{RETRIEVER} --config authors.yaml": "faiss-gpu",
    f"{RETRIEVER} --config cpu.yaml --gpus 0 1": "faiss-gpu",
    SGLANG: "sglang",
}


def pins(file):
    return dict(line.split("==") for line in (ROOT / file).read_text().splitlines() if "==" in line)


class Node:
    """A machine with one GPU and a fresh checkout, on which the demo's environment is active."""

    def __init__(self, folder):
        self.folder, self.checkout, self.tools = folder, folder / "a checkout", folder / "tools"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        for pattern in ("*.sh", "*.toml", "requirements*.txt", "tests/requirements*.txt", "configs/recipe/*"):
            for file in ROOT.glob(pattern):
                self.write(file.relative_to(ROOT), file.read_text())
        for file in (
            "memsearcher/__main__.py",
            "pytest/__main__.py",
            "scripts/bench/learner.py",
            "scripts/bench/step.py",
        ):
            self.write(file, PRINTS_HOW_IT_RAN)
        self.write("pip/__init__.py", "")
        self.write("pip/__main__.py", PIP)
        self.write("authors.yaml", "index_path: e5_Flat.index\nfaiss_gpu: True\n")
        self.write("cpu.yaml", "# faiss_gpu: True\nfaiss_gpu: False\n")
        self.tool("nvidia-smi", NVIDIA_SMI)
        self.tool("nvcc")
        self.tool("c++")
        self.tool("getconf", "echo glibc 2.35")
        self.tool("python3.11", f'[ "$2" != venv ] || set -- "$@" --without-pip; exec "{sys.executable}" "$@"')
        self.activate(pins("requirements.txt"))

    def write(self, file, text):
        (path := self.checkout / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def tool(self, name, code=""):
        self.tools.mkdir(exist_ok=True)
        (self.tools / name).write_text(f"#!/bin/sh\n{code}\n")
        (self.tools / name).chmod(0o755)

    def activate(self, packages):
        """An environment that holds only these packages' records."""
        self.active = self.folder / "active"
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", self.active], check=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": self.active}))
        (self.site / "packaging").symlink_to(Path(packaging.__file__).parent)
        for name, version in packages.items():
            (record := self.site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def start(self, command, **variables):
        usual = {"PATH": f"{self.tools}:{self.active}/bin:/usr/bin:/bin", "HOME": str(self.folder)}
        usual |= {"DRIVER": "580.65.06", "CUDA": "13.0", "PORT": str(free_port()), "PIP_NO_INDEX": "1"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(["bash", "-c", command], cwd=self.checkout, env=usual | variables, text=True, **pipes)

    def run(self, command, **variables):
        return ended(self.start(command, **variables))

    def environment_of(self, command, **variables):
        ran = json.loads(self.run(command, **variables).ok().out)
        assert next(folder for folder in ran["path"] if folder != str(self.tools)) == f"{ran['prefix']}/bin"
        return Path(ran["prefix"]).name

    def installs(self):
        file = self.checkout / "pip/installs"
        return file.read_text().splitlines() if file.exists() else []


def ended(process):
    out, err = process.communicate()
    return Result(process.returncode, out, err)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize(("command", "name"), NEED_A_GPU.items())
def test_a_gpu_job_installs_its_environment_once_and_has_it_on_the_path(node, command, name):
    assert [node.environment_of(command) for _ in range(2)] == [f".venv-{name}"] * 2
    editable = "" if name == "sglang" else " -e a checkout"
    assert node.installs() == [f".venv-{name} -r requirements-{name}.txt{editable}"]


def test_other_jobs_need_no_gpu_environment_and_no_new_driver(node):
    node.write("mine.yaml", "defaults: [laptop]\nseed: 1\n")
    for command in (
        *(f"bash train.sh recipe={name}" for name in ("laptop", "mine.yaml", "one_gpu_quick")),
        "bash train.sh cluster.backend=local",
        *(f"bash train.sh {flags}" for flags in ("recipe=demo", "device=cpu", "sampler.engine=transformers")),
        *(f"bash train.sh {flags}" for flags in ("--show", "--help", "doctor recipe=demo")),
        "CUDA_VISIBLE_DEVICES= bash train.sh",
        *(f"bash eval.sh {flags}" for flags in ("", "--model=org/model --engine transformers", "--model org/model -h")),
        *(f"{RETRIEVER} --config {flags}" for flags in ("cpu.yaml", "absent.yaml", "authors.yaml --help")),
        "bash model_merge.sh run",
    ):
        assert node.environment_of(command, DRIVER="535.54.03", CUDA="12.2") == "active", command
    assert node.installs() == []


def test_an_active_environment_that_has_what_is_needed_is_used_whatever_the_driver(node):
    packages = pins("requirements.txt") | pins("requirements-gpu.txt") | {"faiss-gpu": "1.15.1"}
    del packages["faiss-cpu"]
    node.activate(packages)
    (node.site / "sglang").mkdir()
    (node.site / "sglang/launch_server.py").write_text(PRINTS_HOW_IT_RAN)
    for command in NEED_A_GPU:
        assert node.environment_of(command, DRIVER="535.54.03", CUDA="12.2") == "active", command
    assert node.installs() == []


def test_an_environment_of_sglang_that_was_made_by_hand_is_left_alone_and_put_on_the_path(node):
    node.run("python3.11 -m venv .venv-sglang && .venv-sglang/bin/python -m pip install -r sglang").ok()
    assert node.environment_of(SGLANG) == ".venv-sglang" and len(node.installs()) == 1
    (node.checkout / ".venv-sglang").rename(node.folder / "mine")
    assert node.environment_of(SGLANG, SGLANG_PYTHON=f"{node.folder}/mine/bin/python") == "mine"


def test_an_old_driver_is_named_before_anything_is_installed(node):
    for command in NEED_A_GPU:
        message = node.run(command, DRIVER="570.133.20", CUDA="12.8").refusal()
        assert "driver is 570.133.20" in message and "need 580 or later. Upgrade it" in message
    assert node.installs() == []
    assert node.environment_of("bash train.sh", DRIVER="570.133.20") == ".venv-gpu"  # With compatibility libraries.


def test_what_sglang_needs_is_checked_before_it_is_installed(node):
    assert "there is no /absent/bin/nvcc. Install the CUDA" in node.run(SGLANG, CUDA_HOME="/absent").refusal()
    assert "absent++, which is not on PATH. Install g++" in node.run(SGLANG, CXX="absent++").refusal()
    assert "needs an NVIDIA GPU" in node.run(SGLANG, CUDA_VISIBLE_DEVICES="").refusal()
    node.write("sitecustomize.py", "import sys; sys.version_info = (3, 13, 0)")
    assert "Put python3.11 or python3.12 on PATH" in node.run(SGLANG).refusal()
    node.tool("getconf", "echo glibc 2.28")
    assert "this system has glibc 2.28" in node.run(SGLANG).refusal()
    assert node.installs() == []


def test_a_failing_nvidia_smi_is_reported(node):
    node.tool("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in node.run("bash train.sh").ok().err and node.installs() == []


def test_two_scripts_that_start_at_once_install_once(node):
    node.write("hold", "")
    first = node.start("bash train.sh")
    while first.poll() is None and not (node.checkout / "hold").read_text():
        time.sleep(0.02)
    second = node.start("bash eval.sh --model org/model")
    message = second.stderr.readline()
    results = [ended(first).ok(), ended(second).ok()]
    assert "Waiting for another script" in message and len(node.installs()) == 1
    assert [Path(json.loads(result.out)["prefix"]).name for result in results] == [".venv-gpu"] * 2


def test_a_failed_installation_is_done_again(node):
    node.write("offline", "")
    assert "the installation failed" in node.run(SGLANG).refusal()
    (node.checkout / "offline").unlink()
    assert node.environment_of(SGLANG) == ".venv-sglang" and len(node.installs()) == 2


def test_the_doctor_gets_the_variables_and_flags_may_come_first(node):
    ran = json.loads(node.run("MODEL_PATH=m bash train.sh doctor --gpu-gb 80 recipe=demo --json").ok().out)
    assert ran["arguments"] == ["doctor", "model='m'", "--gpu-gb", "80", "recipe=demo", "--json"]


def test_slurm_starts_ray_from_the_environment_that_trains(node):
    node.tool("srun", 'echo "${PATH%%:*} $3" >ray_was_sought_in')
    node.tool("ray", "test -s ray_was_sought_in")
    node.tool("sleep", "true")
    job = "SLURMD_NODENAME=gpu7 SLURM_JOB_NUM_NODES=1 SLURM_GPUS_ON_NODE=8 bash scripts/slurm.sbatch"
    assert node.environment_of(job) == ".venv-gpu"
    assert (node.checkout / "ray_was_sought_in").read_text() == f"{node.checkout}/.venv-gpu/bin --nodelist=gpu7\n"


def test_the_gpu_tier_keeps_the_machine_s_torch_and_installs_only_what_is_missing(node):
    node.activate(
        pins("requirements.txt") | pins("tests/requirements.txt") | {"torch": "2.11.0+cu130", "setuptools": "80"}
    )
    for has_a_card, option, device, quick in ((True, "", None, []), (False, "--cpu", "cpu", ["--quick"])):
        (node.site / "torch.py").write_text(f"class cuda:\n    is_available = lambda: {has_a_card}")
        tests, benchmark, *step = map(
            json.loads, node.run(f"bash scripts/test.sh gpu {option} -x").ok().out.splitlines()
        )
        assert (tests["arguments"], tests["device"]) == (["tests/gpu", "-m", "gpu", "-x"], device)
        assert benchmark["arguments"] == ["--json", *quick] and len(step) == has_a_card
    assert "sees no GPU" in node.run("bash scripts/test.sh gpu").refusal() and node.installs() == []
    node.activate({"torch": "2.11.0+cu130", "transformers": "5.17.0"})
    tests, _ = map(json.loads, node.run("bash scripts/test.sh gpu --cpu").ok().out.splitlines())
    assert Path(tests["prefix"]).name == "gpu-tier" and node.installs() == ["gpu-tier -r requirements-gpu-tier.txt"]


def test_the_gpu_retriever_s_requirements_are_its_extras_with_faiss_gpu():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = [line for line in (ROOT / "requirements-faiss-gpu.txt").read_text().splitlines() if line[0] not in "#-"]
    listed, declared = (
        {Requirement(line).name for line in side} for side in (lines, extras["local"] + extras["retriever"])
    )
    assert listed == declared - {"faiss-cpu"} | {"faiss-gpu"}


def test_the_engines_tier_tests_the_sglang_that_is_pinned():
    assert pins("tests/requirements-sglang-bare.txt")["sglang"] == pins("requirements-sglang.txt")["sglang"]
