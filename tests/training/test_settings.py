import tomllib
from dataclasses import asdict

import pytest
import yaml
from packaging.requirements import Requirement
from support.commands import ROOT, free_port, run, write_jsonl
from support.world import QUESTIONS

from memsearcher.training.config_files import load_config
from memsearcher.utils.settings import choices


@pytest.mark.parametrize("recipe", choices("recipe"))
def test_every_recipe_loads(recipe, cli):
    assert yaml.safe_load(cli("train", f"recipe={recipe}", "seed=7", "--show").ok().out)["seed"] == 7


@pytest.mark.parametrize(("size", "ranks"), [("3B", 8), ("7B", 8), ("14B", 16)])
def test_paper_recipes_have_the_paper_s_values(size, ranks):
    config = load_config([f"recipe=paper_{size.lower()}"])
    assert (config.model, config.cluster.ranks, config.reward) == (f"Qwen/Qwen2.5-{size}-Instruct", ranks, "paper")
    assert (config.rollout.questions, config.rollout.group_size, config.steps, config.save_every) == (256, 5, None, 20)
    assert asdict(config.rollout.sampling) == {"temperature": 1, "top_p": 0.99, "top_k": 10_000}
    assert config.protocol.is_original and config.protocol.cut_reply == "stop"
    assert list(asdict(config.loss).values()) == [
        0.2,
        3,
        0.001,
        10,
        0.001,
        "tokens",
        False,
        "learner",
        2,
        "ppo",
        {},
        1024,
    ]
    assert list(asdict(config.learner).values())[:4] == [1e-6, 0.01, 1, 640]
    budgets = [getattr(config.protocol, f"max_{name}_tokens") for name in ("reply", "question", "memory", "response")]
    assert (budgets, config.protocol.max_turns, config.protocol.missing_memory) == ([512, 695, 1024, 6024], 5, "stop")


def test_the_authors_variables_become_settings_and_stay_text(tmp_path):
    odd = "it's a ${model} = (3B), $(date) é"
    variables = {"MODEL_PATH": odd, "SAVE_PATH": "2026", "TRAIN_FILES": "[a.jsonl,b.jsonl]", "TEST_FILES": "c d.jsonl"}
    variables |= {"SEARCH_URL": "http://127.0.0.1:8000", "N_GPUS_PER_NODE": 4, "WORLD_SIZE": 2, "LOGGER": "[console]"}
    variables |= {"PROJECT_NAME": "p", "EXPERIMENT_NAME": "loses"}
    shown = run("bash", ROOT / "train.sh", "experiment_name=wins", "--show", cwd=tmp_path, **variables).ok()
    config, here = yaml.safe_load(shown.out), tmp_path.resolve()
    assert (config["model"], config["save_path"], config["logger"]) == (odd, f"{here}/2026", ["console"])
    assert config["data"]["train"] + config["data"]["test"] == [f"{here}/{n}.jsonl" for n in ("a", "b", "c d")]
    assert (config["cluster"]["nodes"], config["cluster"]["ranks_per_node"]) == (2, 4)
    assert (config["project_name"], config["experiment_name"]) == ("p", "wins")


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("stepz=3", "Did you mean steps?"),
        ("group_size=3", "Did you mean rollout.group_size?"),
        ("+colour=red", "there is no key colour"),
        ("recipe=paper", "paper_3b"),
        ("steps=many", "steps is 'many'"),
        ("steps", "key=value"),
        ("rollout.group_size=1", "rollout.group_size is 1"),
        ("rollout.sampling.temperature=0", "must be above 0"),
        ("logger=[console,paper]", "tensorboard"),
        ("protocol.user=hello", "must hold {question}"),
        ("agent=rag", "memsearcher or react"),
        ("protocol=original", "import-original --from FILE"),
        ("device=cuda", "run recipe=demo"),
        ("cluster.nodes=2", "RAY_ADDRESS"),
        ("sampler.tensor_parallel=2", "sampler.tensor_parallel=1"),
        ("data.train=absent.jsonl", "absent.jsonl does not exist. Set data.train (TRAIN_FILES)"),
        ("data.train=unanswered.jsonl", "without answers"),
        ("retriever.url=null", "Set retriever.url (SEARCH_URL)"),
        ("retriever.url=localhost:8000", "like http://127.0.0.1:8000"),
        ("retriever.url=http://127.0.0.1:{port}", "memsearcher index serve"),
        ("model=./absent", "does not exist"),
    ],
)
def test_a_bad_setting_is_refused_before_ray_starts(
    tmp_path, monkeypatch, cli, tiny_model, retriever_url, setting, told
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    write_jsonl(tmp_path / "train.jsonl", QUESTIONS)
    write_jsonl(tmp_path / "unanswered.jsonl", [{"question": "Why?"}])
    good = [f"model={tiny_model}", "data.train=train.jsonl", f"retriever.url={retriever_url}", "protocol=brief"]
    good += ["device=cpu", "cluster.ranks_per_node=1"]
    message = cli("train", *good, setting.replace("{port}", str(free_port()))).refusal()
    assert told in message and message.count("\n") == 1


def test_the_requirements_pin_all_that_the_project_declares():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *(line for own in project["optional-dependencies"].values() for line in own)]
    files = ["requirements.txt", "requirements-gpu.txt", "tests/requirements.txt", "tests/requirements-dev.txt"]
    lines = [line for file in files for line in (ROOT / file).read_text().splitlines() if line[0] not in "#-"]
    pins = dict(line.split("==") for line in lines)
    wanted = [requirement for requirement in map(Requirement, declared) if requirement.name != "memsearcher"]
    assert {requirement.name for requirement in wanted} == pins.keys()
    assert [requirement for requirement in wanted if pins[requirement.name] not in requirement.specifier] == []
