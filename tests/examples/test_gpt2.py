"""The GPT-2 example, on a small model with random weights."""

import json
import string

import numpy as np
import pytest
from safetensors.numpy import save_file

import hcq
from examples import gpt2

WIDTH, LAYERS, HEADS, POSITIONS = 48, 2, 3, 40
LETTERS = string.ascii_letters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shapes = {"wte.weight": (len(LETTERS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    layers = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(LAYERS):
        for name, (rows, columns) in layers.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"h.{layer}.{name}.bias"] = (columns * WIDTH,)
    for name in ["ln_f", *(f"h.{layer}.ln_{which}" for layer in range(LAYERS) for which in (1, 2))]:
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("model")
    weights = {
        f"transformer.{name}": generator.normal("ln_" in name and "weight" in name, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": LAYERS, "n_head": HEADS}))
    vocabulary = {"type": "BPE", "vocab": {letter: index for index, letter in enumerate(LETTERS)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": vocabulary}))
    return folder


def test_one_call_decodes_as_numpy_does(gpu, folder):
    model, prompt = gpt2.load_model(str(folder)), list(range(29))
    tokens, logits = gpt2.generate(gpt2.capture_decoder(gpu, model, 35), *gpt2.make_room(gpu, model, 35), prompt, 7)
    expected = gpt2.reference(model, prompt + tokens[:-1])[len(prompt) - 1 :]
    assert tokens == expected.argmax(-1).tolist() and len(tokens) == 7 and len(set(tokens)) > 2
    np.testing.assert_allclose(logits, expected, atol=2e-3)


def test_it_stops_at_an_end_token_that_it_generates_or_at_the_limit(gpu, folder):
    model, text = gpt2.load_model(str(folder)), [3]
    while len(set(text[1:])) < 3:
        text.append(int(gpt2.reference(model, text)[-1].argmax()))
    model = model._replace(end_token=text[-1])
    decoder, room = gpt2.capture_decoder(gpu, model, 12), gpt2.make_room(gpu, model, 12)
    assert gpt2.generate(decoder, *room, text[:1], 12)[0] == text[1:]
    assert gpt2.generate(decoder, *room, text[:1], 2)[0] == text[1:3]
    assert len(gpt2.generate(decoder, *room, [text[-1]], 1)[0]) == 1
    with pytest.raises(hcq.UsageError, match="slice"):
        gpt2.generate(decoder, *room, text[:2], 12)


def test_the_program_checks_itself_and_explains_mistakes(folder, capsys):
    options = ["--model", str(folder), "--devices", "mock:gfx1100"]
    assert gpt2.main(["abc", "--tokens", "2", "--check", *options]) == 0
    assert "2 of 2 tokens equal numpy's" in capsys.readouterr().out
    for mistake, message in [([""], "at least"), (["abc", "--tokens", "39"], "41 together at most")]:
        assert gpt2.main([*mistake, *options]) == 1 and message in capsys.readouterr().err
    assert gpt2.main(["--model", str(folder.parent)]) == 1 and "has no config.json" in capsys.readouterr().err
