"""Greedy decoding with GPT-2. One call of one graph reads the prompt and generates, until the end token or the limit.

pip install "hcq[examples]"
python examples/gpt2.py "The meaning of life is" --tokens 8 --check
python examples/gpt2.py "Once upon a time" --devices mock:sm_90 --model path/to/folder
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import hcq

THREADS, WARP = 128, 32
SOURCE = (
    f"constexpr int THREADS = {THREADS}, WARP = {WARP};\n"
    + r"""
__device__ float warp_sum(float value) {
  for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ float warp_max(float value) {
  for (int distance = WARP / 2; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

__global__ void add(float *out, const float *a, const float *b, int n) {
  int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

// Go to the next position. Its round runs if the text goes on, and chooses a token unless the prompt has that one.
__global__ void advance(int *position, int *goes_on, int *chooses, const int *tokens, int given, int limit, int end) {
  int at = ++*position;
  *goes_on = at + 1 < given + limit && (at < given || tokens[at] != end);
  *chooses = at + 1 >= given;
}

__global__ void embed(float *out, const float *of_word, const float *of_position, const int *tokens,
                      const int *position, int width) {
  int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < width) out[i] = of_word[(size_t)tokens[*position] * width + i] + of_position[*position * width + i];
}

__global__ void set_row(float *table, const float *values, const int *position, int first, int n) {
  int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) table[(size_t)(*position - first) * n + i] = values[i];
}

// One warp.
__global__ void normalize(float *out, const float *x, const float *gain, const float *bias, int n, float epsilon) {
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < n; i += WARP) sum += x[i];
  float mean = warp_sum(sum) / n;
  for (int i = threadIdx.x; i < n; i += WARP) squares += (x[i] - mean) * (x[i] - mean);
  float scale = 1 / sqrtf(warp_sum(squares) / n + epsilon);
  for (int i = threadIdx.x; i < n; i += WARP) out[i] = (x[i] - mean) * scale * gain[i] + bias[i];
}

// A thread for each column, so that neighbours read neighbouring weights.
__global__ void linear(float *out, const float *x, const float *weights, const float *bias, int rows, int columns,
                       bool gelu) {
  int column = blockIdx.x * THREADS + threadIdx.x;
  if (column >= columns) return;
  float y = bias[column];
  for (int row = 0; row < rows; row++) y += x[row] * weights[(size_t)row * columns + column];
  out[column] = gelu ? 0.5f * y * (1 + tanhf(0.7978845608f * (y + 0.044715f * y * y * y))) : y;
}

// A warp for each head. A row of the cache holds one position's keys, then its values.
__global__ void attend(float *out, const float *query, const float *cache, const int *position, int width) {
  extern __shared__ float scores[];
  int length = *position + 1, size = width / gridDim.x, first = blockIdx.x * size;
  float top = -INFINITY, total = 0;
  for (int t = threadIdx.x; t < length; t += WARP) {
    float score = 0;
    for (int i = first; i < first + size; i++) score += query[i] * cache[2 * t * width + i];
    top = fmaxf(top, scores[t] = score / sqrtf(size));
  }
  top = warp_max(top);
  for (int t = threadIdx.x; t < length; t += WARP) total += scores[t] = expf(scores[t] - top);
  total = warp_sum(total);
  __syncthreads();
  for (int i = first + threadIdx.x; i < first + size; i += WARP) {
    float sum = 0;
    for (int t = 0; t < length; t++) sum += scores[t] * cache[(2 * t + 1) * width + i];
    out[i] = sum / total;
  }
}

// A warp for each word.
__global__ void unembed(float *logits, const float *x, const float *embeddings, int words, int width) {
  int word = (blockIdx.x * THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
  if (word >= words) return;
  float sum = 0;
  for (int i = lane; i < width; i += WARP) sum += x[i] * embeddings[(size_t)word * width + i];
  sum = warp_sum(sum);
  if (lane == 0) logits[word] = sum;
}

// One warp. Of equal logits the first wins, as in numpy.
__global__ void choose_next(int *tokens, const float *logits, const int *position, int words) {
  int best = 0;
  for (int word = threadIdx.x; word < words; word += WARP)
    if (logits[word] > logits[best]) best = word;
  for (int distance = WARP / 2; distance; distance /= 2) {
    int other = __shfl_xor_sync(~0u, best, distance);
    if (logits[other] > logits[best] || (logits[other] == logits[best] && other < best)) best = other;
  }
  if (threadIdx.x == 0) tokens[*position + 1] = best;
}
"""
)
add, advance, embed, set_row, normalize, linear, attend, unembed, choose_next = (
    hcq.Kernel(SOURCE, name)
    for name in ("add", "advance", "embed", "set_row", "normalize", "linear", "attend", "unembed", "choose_next")
)

# The settings of config.json that would change the computation, with the values that these kernels implement.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Model(NamedTuple):
    weights: dict[str, np.ndarray]
    layers: int
    heads: int
    epsilon: float
    end_token: int  # -1 for none


def blocks(threads):
    return (threads + THREADS - 1) // THREADS


def capture_decoder(gpu: hcq.Device, model: Model, positions: int) -> hcq.Graph:
    """The graph continues the first `given` of `tokens` by up to `limit`, and fills a row of `logits` for each.

    It returns the position of the last token.
    """
    uploads = tqdm(model.weights.items(), "upload", unit="tensor", leave=False, disable=None)  # only on a terminal
    weights = {name: gpu.array(array) for name, array in uploads}
    words, width = weights["wte.weight"].shape
    caches = gpu.empty((model.layers, positions, 2 * width), np.float32)

    def plus(a, b):
        out = gpu.empty(width, np.float32)
        add[blocks(width), THREADS](out, a, b, width)
        return out

    def norm(x, name):
        out = gpu.empty(width, np.float32)
        normalize[1, WARP](out, x, weights[f"{name}.weight"], weights[f"{name}.bias"], width, model.epsilon)
        return out

    def dense(x, name, gelu=False):
        rows, columns = weights[f"{name}.weight"].shape
        out = gpu.empty(columns, np.float32)
        linear[blocks(columns), THREADS](
            out, x, weights[f"{name}.weight"], weights[f"{name}.bias"], rows, columns, gelu
        )
        return out

    def forward(tokens, position):
        x = gpu.empty(width, np.float32)
        embed[blocks(width), THREADS](x, weights["wte.weight"], weights["wpe.weight"], tokens, position, width)
        for layer, cache in enumerate(caches):
            projected = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            set_row[blocks(2 * width), THREADS](cache, projected[width:], position, 0, 2 * width)
            mixed = gpu.empty(width, np.float32)
            attend[model.heads, WARP, 4 * positions](mixed, projected[:width], cache, position, width)
            x = plus(x, dense(mixed, f"h.{layer}.attn.c_proj"))
            hidden = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc", gelu=True)
            x = plus(x, dense(hidden, f"h.{layer}.mlp.c_proj"))
        return x

    def decode(tokens, logits, given, limit):
        tokens, logits = tokens[: given + limit], logits[:limit]  # so that a call which needs more room is refused
        position, goes_on, chooses = (gpu.empty((), np.int32) for _ in range(3))

        def move_on():
            advance[1, 1](position, goes_on, chooses, tokens, given, limit, model.end_token)

        def choose(x):
            scores = gpu.empty(words, np.float32)
            unembed[blocks(words * WARP), THREADS](scores, norm(x, "ln_f"), weights["wte.weight"], words, width)
            choose_next[1, WARP](tokens, scores, position, words)
            set_row[blocks(words), THREADS](logits, scores, position, given - 1, words)

        def step():
            x = forward(tokens, position)
            hcq.cond(chooses, lambda: choose(x))
            move_on()

        hcq.fill(position, -1)
        move_on()
        hcq.while_loop(goes_on, step, at_most=positions)
        return position

    return hcq.capture(decode, *make_room(gpu, model, positions), 1, 1)


def make_room(gpu: hcq.Device, model: Model, positions: int) -> tuple[hcq.Buffer, hcq.Buffer]:
    """For the tokens and for the logits."""
    return gpu.empty(positions + 1, np.int32), gpu.empty((positions, len(model.weights["wte.weight"])), np.float32)


def generate(decoder: hcq.Graph, tokens: hcq.Buffer, logits: hcq.Buffer, prompt: list[int], limit: int):
    """The new tokens, and the logits that chose them."""
    tokens[: len(prompt)].write(prompt)
    length = int(decoder(tokens, logits, len(prompt), limit).numpy()) + 1
    return tokens[len(prompt) : length].numpy().tolist(), logits[: length - len(prompt)].numpy()


def reference(model: Model, tokens: list[int]) -> np.ndarray:
    """The logits after each token, from a plain forward pass over them all."""
    weights, length = model.weights, len(tokens)

    def norm(x, name):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + model.epsilon)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    for layer in range(model.layers):
        projected = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        queries, keys, values = projected.reshape(length, 3, model.heads, -1).transpose(1, 2, 0, 3)
        scores = queries @ keys.transpose(0, 2, 1) / keys.shape[-1] ** 0.5
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ values
        x = x + dense(mixed.transpose(1, 0, 2).reshape(length, -1), f"h.{layer}.attn.c_proj")
        hidden = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        hidden = 0.5 * hidden * (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3)))
        x = x + dense(hidden, f"h.{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def find_file(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise ValueError(f"{folder} has no {name}")
        return folder / name
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        raise ValueError(f"{model} is no folder, and the Hugging Face hub gave no {name} for it: {error}") from None


def load_model(model: str) -> Model:
    config = json.loads(find_file(model, "config.json").read_bytes())
    for setting, supported in SUPPORTED.items():
        if config.get(setting, supported) != supported:
            raise ValueError(f"{model} has {setting}={config[setting]!r}, and this example needs {supported!r}")
    weights = {
        name.removeprefix("transformer."): array.astype(np.float32, copy=False)
        for name, array in load_file(find_file(model, "model.safetensors")).items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))  # masks, and a copy of wte
    }
    epsilon, end_token = config.get("layer_norm_epsilon", 1e-5), config.get("eos_token_id")
    if not isinstance(end_token, int | None):
        raise ValueError(f"{model} has eos_token_id={end_token!r}, and this example needs one number")
    return Model(weights, config["n_layer"], config["n_head"], epsilon, -1 if end_token is None else end_token)


def run(arguments: argparse.Namespace) -> int:
    model = load_model(arguments.model)
    tokenizer = Tokenizer.from_file(str(find_file(arguments.model, "tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1 on; transformers installs an older one
        tokenizer = tokenizer.compile()
    prompt = list(tokenizer.encode(arguments.prompt).ids)
    positions, most = len(prompt) + arguments.tokens - 1, len(model.weights["wpe.weight"])
    if not prompt or arguments.tokens < 1 or positions > most:
        raise ValueError(f"the prompt and --tokens need one token each at least, and {most + 1} together at most")

    with hcq.open(arguments.devices) as gpus:
        decoder = capture_decoder(gpus[0], model, positions)
        print(f"One graph of {len(decoder)} nodes on {gpus[0].name} ({gpus[0].arch}), called once", file=sys.stderr)
        tokens, logits = generate(decoder, *make_room(gpus[0], model, positions), prompt, arguments.tokens)
    print(tokenizer.decode(prompt + tokens))

    if arguments.check:
        expected = reference(model, prompt + tokens[:-1])[len(prompt) - 1 :]
        agreed, difference = np.sum(expected.argmax(-1) == tokens), np.abs(expected - logits).max()
        print(f"{agreed} of {len(tokens)} tokens equal numpy's; logits differ by {difference:.1e} at most")
        return int(agreed != len(tokens))
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=8, help="the most to generate (default: 8)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--devices", help='such as "nv:0" or "mock:gfx1100" (default: $HCQ_DEVICES, else the first GPU)'
    )
    parser.add_argument("--check", action="store_true", help="compare with a forward pass in numpy")
    try:
        return run(parser.parse_args(argv))
    except (hcq.Error, OSError, SafetensorError, ValueError) as error:
        print(f"gpt2: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
