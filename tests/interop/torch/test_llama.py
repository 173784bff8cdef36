"""The Llama example and the tool that measures it, on a small model with random weights."""

import argparse
import gc
import json
import shutil
import string

import pytest
import torch
import transformers

import hcq
from examples import llama
from tools import compare_torch

gc.set_threshold(700)  # which the example has raised for its own process

LETTERS = string.ascii_letters
CONTEXT = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(LETTERS), "hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    vocabulary = {"type": "BPE", "vocab": {letter: index for index, letter in enumerate(LETTERS)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": vocabulary, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def eager(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def test_three_gpus_of_both_vendors_decode_as_eager_pytorch_does(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with hcq.open("mock:gfx1100*2,sm_90") as devices:
        gpus = [*devices]
        graphs = llama.capture(gpus, model, CONTEXT)
        for prompt in ([5, 9], list(range(11))):
            tokens = [*llama.generate(gpus, graphs, prompt, 5)]
            assert tokens == eager(model, prompt, 5) and len(set(tokens)) > 2
        assert [*llama.generate(gpus, graphs, prompt, 5, [tokens[1]])] == tokens[: tokens.index(tokens[1]) + 1]
    assert llama.check(model, prompt, tokens) and not llama.check(model, prompt, [*tokens[:-1], tokens[-1] - 1])


def options(folder):
    return ["--model", str(folder), "--context", str(CONTEXT), "--devices", "mock:sm_90"]


def is_greedy(folder, tokens):
    """After "abc", in bfloat16, where rounding may decide a tie."""
    return llama.check(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16"), [0, 1, 2], tokens)


def test_the_program_checks_itself_and_explains_mistakes(folder, capsys):
    assert llama.main([*options(folder), "--prompt", "abc", "--tokens", "4", "--check"]) == 0
    text, verdict = capsys.readouterr().out.splitlines()
    assert text[:3] == "abc" and is_greedy(folder, [*map(LETTERS.index, text[3:])]) and "of 4 tokens equal" in verdict
    for mistake, message in [
        (["--prompt", ""], "at least"),
        (["--tokens", "14"], "16 together at most"),
        (["--tp", "2"], "number of GPUs, which is 1"),
        (["--tp", "2", "--devices", "mock:sm_90*2"], "heads divide"),
    ]:
        assert llama.main([*options(folder), "--prompt", "abc", "--tokens", "4", *mistake]) == 1
        assert message in capsys.readouterr().err


@pytest.fixture
def records(monkeypatch):
    """Of the tool's workers. Those that need torch run in this process, since importing it takes long."""
    found, in_new_process = {}, compare_torch.in_new_process

    def run(worker, arguments):
        own = argparse.Namespace(**vars(arguments), worker=worker, started=compare_torch.now())
        if worker not in found:
            found[worker] = (
                in_new_process(worker, arguments) if worker == "load" else compare_torch.WORKERS[worker](own)
            )
        return found[worker]

    monkeypatch.setattr(compare_torch, "in_new_process", run)
    return found


def test_the_tool_compares_tokens_and_gives_no_verdict_on_mocks(folder, records, capsys):
    argv = [*options(folder), "--prompt", "abc", "--tokens", "4", "--rounds", "1", "--torch-device", "cpu"]
    assert compare_torch.main([*argv, "--sides", "hcq", "eager"]) == 0
    assert "No verdict" in capsys.readouterr().out
    assert all(len(each["tokens"]) == 4 and is_greedy(folder, each["tokens"]) for each in records.values())
    records["hcq"]["tokens"] = [*records["eager"]["tokens"][:2], -1, -1]
    assert compare_torch.main([*argv, "--sides", "hcq", "eager", "--dtype", "float32"]) == 1
    assert "2 of 4, wrong" in capsys.readouterr().out


def test_the_tool_measures_the_host_and_checks_a_saved_model_without_torch(folder, records, capsys):
    assert compare_torch.main([*options(folder), "--prompt", "abc", "--host", "--rounds", "1", "--batch", "2"]) == 0
    tokens = records["start"]["tokens"]
    assert len(tokens) == 7 and is_greedy(folder, tokens) and records["load"]["token"] == tokens[1]
    assert records["memory"]["vram"] > 0 and "are right" in capsys.readouterr().out


def test_the_tool_can_do_without_the_models_weights(folder, records, tmp_path, capsys):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    argv = [*options(bare), "--prompt", "abc", "--tokens", "4", "--rounds", "1", "--torch-device", "cpu"]
    assert compare_torch.main([*argv, "--sides", "eager"]) == 1
    assert compare_torch.main([*argv, "--sides", "eager", "--random-weights"]) == 0
    assert "with random weights" in capsys.readouterr().out and records["eager"]["is_greedy"]
