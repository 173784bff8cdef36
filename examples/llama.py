"""Greedy decoding with an unmodified Llama from transformers: one graph for the prompt, and one call for each token.

pip install "hcq[examples,torch]" transformers
python examples/llama.py --prompt "What is a GPU?" --chat
python examples/llama.py --tokens 3 --dtype float32 --check --tp 3 --devices "mock:gfx1100*2,sm_90"
"""

# ruff: noqa: E402
import argparse
import copy
import gc
import inspect
import sys
from collections.abc import Iterator
from typing import NamedTuple

gc.set_threshold(3_000_000)  # the start makes over a million objects, which Python would search again and again

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache, TextStreamer

import hcq
from hcq.interop.torch import Bridge

# The axis along which each weight is split. A GPU that has some of a layer's inputs gets one term of its result.
SPLITS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1, "gate_proj": 0, "up_proj": 0, "down_proj": 1}


class Decoder(torch.nn.Module):
    """Plain PyTorch. The cache, which has the position, and the last token are state: hcq keeps them on the GPU."""

    def __init__(self, model, context: int, ranks: int = 1):
        super().__init__()
        config, self.model, self.ranks = model.config, model, ranks
        self.cache = StaticCache(config, max_cache_len=context)
        # transformers has renamed it, and its models pass over a keyword that they do not know.
        self.cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        heads = config.num_key_value_heads // ranks
        self.cache.early_initialization(1, heads, config.head_dim, model.dtype, model.device)
        self.token = torch.nn.Buffer(torch.zeros(1, 1, dtype=torch.int64, device=model.device))

    def prefill(self, prompt):
        self.cache.reset()
        return self.advance(prompt)

    def step(self):
        return self.advance(self.token)

    @torch.no_grad()
    def advance(self, tokens):
        logits = self.model(tokens, logits_to_keep=1, **{self.cache_keyword: self.cache}).logits
        self.token.copy_(logits.argmax(-1))
        if self.ranks > 1:
            dist.broadcast(self.token, 0)  # two vendors round differently, and might choose different tokens
        return self.token


def split(model, rank: int, ranks: int):
    """One GPU's share of the heads and of the hidden units. Its weights are views, and hcq uploads only those."""
    share = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
    for name, layer in share.named_modules():
        if (axis := SPLITS.get(name.rpartition(".")[2])) is None:
            continue
        layer.weight = torch.nn.Parameter(layer.weight.tensor_split(ranks, axis)[rank])
        if layer.bias is not None:
            layer.bias = torch.nn.Parameter(layer.bias / ranks if axis else layer.bias.tensor_split(ranks)[rank])
        if axis == 1:
            layer.register_forward_hook(lambda _layer, _inputs, term: dist.all_reduce(term))
    return share


class Graphs(NamedTuple):
    prefill: hcq.Graph  # takes the prompt and gives a token, each in a list with a buffer for every GPU
    step: hcq.Graph  # writes the next token to a host buffer


def capture(gpus: list[hcq.Device], model, context: int, shortest: int = 2) -> Graphs:
    """A `shortest` prompt of 1 takes longer to compile, since transformers has other code for it."""
    ranks, bridge = len(gpus), Bridge(gpus)
    if ranks > 1 and (model.config.model_type != "llama" or model.config.num_key_value_heads % ranks):
        raise ValueError(f"--tp {ranks} needs a Llama whose key and value heads divide by that")
    decoders = [Decoder(split(model, rank, ranks) if ranks > 1 else model, context, ranks) for rank in range(ranks)]
    example = torch.zeros(1, min(context, 32), dtype=torch.int64)
    shapes = ({1: torch.export.Dim("length", min=shortest, max=context)},)

    with tqdm(total=2, desc="Compiling, uploading", unit="graph", leave=False, disable=None) as bar:  # on a terminal
        step = bridge.capture([each.step for each in decoders])
        bar.update()
        prefill = bridge.capture([each.prefill for each in decoders], example, dynamic_shapes=shapes)
        bar.update()
    return Graphs(prefill, hcq.capture(lambda slot: hcq.copy(slot, step()[0]), new_slot(gpus[0])))


def new_slot(gpu: hcq.Device) -> hcq.Buffer:
    """For a token. Reading host memory waits only for the call that writes it."""
    return gpu.empty((1, 1), np.int64, host=True)


def generate(gpus: list[hcq.Device], graphs: Graphs, prompt: list[int], limit: int, ends=()) -> Iterator[int]:
    """The GPUs work on the next token while the host reads this one."""
    slot, next_slot = new_slot(gpus[0]), new_slot(gpus[0])
    hcq.copy(slot, graphs.prefill([gpu.array(np.int64([prompt])) for gpu in gpus])[0])
    for count in range(1, limit + 1):
        if count < limit:
            graphs.step(next_slot)
        yield (token := slot.numpy().item())
        if token in ends:
            return
        slot, next_slot = next_slot, slot


@torch.no_grad()
def check(model, prompt: list[int], tokens: list[int]) -> bool:
    """Whether eager PyTorch would choose each token, or rates it the same but for rounding."""
    text = torch.tensor([prompt + tokens[:-1]], device=model.device)
    logits = model(text, logits_to_keep=len(tokens)).logits[0].float().cpu()
    agreed = (logits.argmax(-1) == torch.tensor(tokens)).sum()
    gap = (logits.amax(-1) - logits[range(len(tokens)), tokens]).max()
    print(f"{agreed} of {len(tokens)} tokens equal eager PyTorch's; their logits are at most {gap:.2g} below its best")
    return bool(gap <= 4 * torch.finfo(model.dtype).eps * logits.abs().max())


def load(arguments: argparse.Namespace):
    """The tokenizer, the prompt's tokens and the model."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if arguments.chat:
        chat = [{"role": "user", "content": arguments.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer.encode(arguments.prompt)
    if (
        not prompt
        or arguments.tokens < 1
        or len(prompt) + arguments.tokens > arguments.context
        or arguments.context < 3
    ):
        raise ValueError(
            f"the prompt and --tokens need one token each at least, and --context {arguments.context} together at most"
        )
    return tokenizer, prompt, AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)


def run(arguments: argparse.Namespace) -> int:
    with hcq.open(arguments.devices) as devices:
        if not 1 <= arguments.tp <= len(devices):
            raise ValueError(f"--tp is from 1 to the number of GPUs, which is {len(devices)}")
        gpus, (tokenizer, prompt, model) = [*devices][: arguments.tp], load(arguments)
        graphs = capture(gpus, model, arguments.context, shortest=min(len(prompt), 2))
        names = ", ".join(gpu.arch for gpu in gpus)
        print(f"One call of {len(graphs.step)} nodes for each token, on {names}", file=sys.stderr)

        ends = np.atleast_1d(model.generation_config.eos_token_id).tolist()
        tokens, text = [], TextStreamer(tokenizer, skip_special_tokens=True)
        if not arguments.chat:
            text.put(torch.tensor(prompt))
        for token in generate(gpus, graphs, prompt, arguments.tokens, ends):
            tokens.append(token)
            text.put(torch.tensor([token]))
        text.end()
    return int(arguments.check and not check(model, prompt, tokens))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=name, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, instead of continuing it")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate (default: %(default)s)")
    parser.add_argument("--context", type=int, default=256, help="the cache's length (default: %(default)s)")
    parser.add_argument("--devices", help='such as "nv:0" or "mock:sm_90*3" (default: $HCQ_DEVICES, else all GPUs)')
    parser.add_argument("--tp", type=int, default=1, help="split the model over this many GPUs")
    parser.add_argument("--check", action="store_true", help="compare with eager PyTorch on the CPU")
    try:
        return run(parser.parse_args(argv))
    except (hcq.Error, OSError, ValueError) as error:
        print(f"llama: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
