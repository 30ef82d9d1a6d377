import json

import pytest
from support.commands import write_jsonl
from support.models import make_tokenizer
from support.world import QUESTIONS
from transformers import Qwen2Config


@pytest.fixture
def doctor(cli, tmp_path, retriever_url, original_prompts):
    """For a model of Qwen2.5-3B's shape, of which there is only the config."""
    shape = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151_936}
    Qwen2Config(**shape, num_attention_heads=16, num_key_value_heads=2, tie_word_embeddings=True).save_pretrained(
        tmp_path
    )
    make_tokenizer().save_pretrained(tmp_path)
    settings = [f"model={tmp_path}", f"data.train={write_jsonl(tmp_path / 'train.jsonl', QUESTIONS)}", "data.test=[]"]
    settings += [f"retriever.url={retriever_url}", f"save_path={tmp_path / 'run'}"]
    return lambda *arguments: cli("doctor", *settings, *arguments)


@pytest.mark.parametrize(
    ("recipe", "card", "fits"), [("one_gpu", 80, True), ("one_gpu", 48, False), ("one_gpu_lora", 24, True)]
)
def test_each_one_gpu_recipe_fits_its_card(doctor, tmp_path, recipe, card, fits):
    found = json.loads(doctor(f"recipe={recipe}", "--gpu-gb", card, "--json").out)
    assert found["memory_ok"] is fits and not (tmp_path / "run").exists()
    if recipe == "one_gpu":  # 3.09 billion weights, each with a gradient and two moments in float32.
        assert found["learning_gb"] > 3.09 * 16 and found["checkpoint_gb"] == pytest.approx(3.09 * 12, rel=0.01)


def test_every_problem_is_told_at_once(doctor):
    result = doctor("recipe=paper_3b", "data.train=absent.jsonl", "retriever.url=null", "--gpu-gb", 2)
    assert "questions, retriever, memory" in result.refusal()
    assert "absent.jsonl does not exist" in result.out and "lora_rank" in result.out
