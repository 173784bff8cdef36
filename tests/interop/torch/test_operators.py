"""Operators against eager PyTorch, on PyTorch's own samples.

A few samples of each are drawn, and the vendors take turns. HCQ_ALL_SAMPLES=1 runs every sample on both.
"""

import functools
import os
import random
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import hcq

EVERYTHING = bool(os.environ.get("HCQ_ALL_SAMPLES"))
ARCHS = "gfx1100", "sm_90"
BATCH = 40  # samples in one captured function
DRAWN = 2  # of an operator's samples in float32. One more is of another type, and those take turns
HALVES = torch.bfloat16, torch.float16
ALL_TYPES = *HALVES, torch.int64, torch.bool
TOLERANCES = {  # for sums, whose terms reach 81 in these samples. Others have assert_close's own
    torch.float32: {"rtol": 1e-5, "atol": 1e-4},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 3e-2},
    torch.float16: {"rtol": 2e-3, "atol": 4e-3},
}


class Family(NamedTuple):
    names: str
    other_types: tuple = HALVES
    sums: bool = False  # in another order than the CPU, or with other steps


FAMILIES = {
    "arithmetic": Family(
        "add sub mul div.no_rounding_mode div.floor_rounding remainder pow neg abs clamp maximum lerp addcmul",
        ALL_TYPES,
    ),
    "logic": Family("eq ne lt ge logical_and logical_not where masked_fill isnan", ALL_TYPES),
    "functions": Family("exp log sqrt rsqrt sin cos tanh sigmoid F.relu F.gelu F.silu F.leaky_relu F.softplus F.glu"),
    "reductions": Family(
        "sum mean prod amax argmax min.reduction_with_dim var logsumexp all any linalg.vector_norm cumsum",
        ALL_TYPES,
        sums=True,
    ),
    "norms": Family(
        "softmax log_softmax F.normalize F.layer_norm F.group_norm F.batch_norm F.rms_norm F.cosine_similarity",
        sums=True,
    ),
    "pooling": Family("F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d F.adaptive_max_pool2d", sums=True),
    "resizing": Family(
        """F.interpolate.nearest F.interpolate.bilinear _upsample_bilinear2d_aa F.pixel_shuffle
        F.pad.constant F.pad.reflect F.pad.replicate""",
        sums=True,
    ),
    "views": Family(
        """view reshape permute transpose expand squeeze unsqueeze flatten narrow select as_strided diagonal unfold
        flip roll repeat repeat_interleave cat stack split chunk tril""",
        ALL_TYPES,
    ),
    "creation": Family("arange linspace full zeros_like new_ones eye long bool half", ALL_TYPES),
    "losses": Family(
        "F.cross_entropy F.nll_loss F.mse_loss F.binary_cross_entropy_with_logits F.kl_div F.smooth_l1_loss", sums=True
    ),
    "products": Family("mm bmm addmm baddbmm matmul F.linear einsum", (*HALVES, torch.int64), sums=True),
    "layers": Family("F.conv1d F.conv2d F.conv_transpose2d F.scaled_dot_product_attention", sums=True),
    "indexing": Family(
        "sort topk __getitem__ gather index_select index_put index_add scatter_add F.embedding", ALL_TYPES, sums=True
    ),
}
DIFFERENTIATED = {
    "dense": "F.gelu softmax F.layer_norm F.batch_norm F.cross_entropy F.embedding F.linear",
    "images": """F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d F.interpolate.bilinear
        _upsample_bilinear2d_aa F.pad.replicate""",
}
REFUSED = {  # which samples, and what the error says
    "narrow": (lambda args, _: torch.is_tensor(args[2]), "reads a tensor's value"),
    "repeat_interleave": (
        lambda _, keywords: torch.is_tensor(keywords["repeats"]) and "output_size" not in keywords,
        "the shape of what aten.repeat_interleave.Tensor gives depends on values",
    ),
    "F.embedding": (lambda _, keywords: "max_norm" in keywords, "no GPU kernel for aten.embedding_renorm"),
    "__getitem__": (
        lambda args, _: any(torch.is_tensor(each) and each.dtype is torch.bool for each in tree_leaves(args[1])),
        "depends on values",
    ),
}


class Case(NamedTuple):
    label: str
    function: Any
    arguments: Any  # the positional ones and the keywords
    tolerance: dict


def turns(names):
    """Each with the chips that it runs on."""
    pairs = [(name, arch) for name in names for arch in ARCHS]
    return pairs if EVERYTHING else [(name, ARCHS[index % 2]) for index, name in enumerate(names)]


@pytest.mark.parametrize(("family", "arch"), turns(FAMILIES))
def test_operators_equal_eager(bridge, family):
    names, other_types, sums = FAMILIES[family]
    cases = []
    for index, name in enumerate(names.split()):
        others = [each for each in other_types if each in op_infos()[name].supported_dtypes("cpu")]
        cases += draw(name, torch.float32, DRAWN, sums=sums)
        for dtype in others if EVERYTHING else others[index % max(len(others), 1) :][:1]:
            cases += draw(name, dtype, 1, sums=sums)
    check_all(bridge, cases)


@pytest.mark.parametrize(("family", "arch"), turns(DIFFERENTIATED))
def test_gradients_equal_eager(bridge, family):
    names = DIFFERENTIATED[family].split()
    check_all(bridge, [case for name in names for case in draw(name, torch.float32, 1, sums=True, backward=True)])


@pytest.mark.parametrize(("name", "arch"), turns(REFUSED))
def test_these_samples_are_refused(bridge, name):
    is_refused, message = REFUSED[name]
    cases = [case for case in samples(name, torch.float32) if is_refused(*case.arguments)]
    assert cases
    for case in cases:
        with pytest.raises(hcq.UsageError, match=message):
            run(bridge, [case])


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return {info.full_name.replace("nn.functional.", "F."): info for info in op_db}


def draw(name, dtype, count, **options):
    is_refused, _ = REFUSED.get(name, (lambda *_: False, ""))
    cases = [case for case in samples(name, dtype, **options) if not is_refused(*case.arguments)]
    assert cases, name
    return cases if EVERYTHING else random.Random(f"{name} {dtype}").sample(cases, min(count, len(cases)))


def samples(name, dtype, *, sums=False, backward=False):
    info = op_infos()[name]
    function = functools.partial(gradients, info.op) if backward else info.op
    tolerance = TOLERANCES.get(dtype, {}) if sums else {}
    return [
        Case(f"{name} {dtype} #{index}", function, ((each.input, *each.args), each.kwargs), tolerance)
        for index, each in enumerate(info.sample_inputs("cpu", dtype, requires_grad=backward))
        # Another generator drops other elements.
        if not each.kwargs.get("dropout_p")
    ]


def gradients(function, *args, **keywords):
    inputs = [each for each in tree_leaves((args, keywords)) if torch.is_tensor(each) and each.requires_grad]
    results = [each for each in tree_leaves(function(*args, **keywords)) if each.requires_grad]
    weights = [(torch.arange(each.numel()) % 7 - 2).to(each.dtype).reshape(each.shape) for each in results]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True) if results else ()


def run(bridge, cases):
    """For each case, the results and then the tensors that it was given. Those with strides are reached as state."""
    tensors = {id(each): each for case in cases for each in tree_leaves(case.arguments) if torch.is_tensor(each)}
    passed = [each for each in tensors.values() if is_whole(each)]

    def function(stand_ins):
        by_id = dict(zip(map(id, passed), stand_ins, strict=True))
        given = [tree_map_only(torch.Tensor, lambda each: by_id.get(id(each), each), case.arguments) for case in cases]
        return [plain(case.function(*args, **keywords)) for case, (args, keywords) in zip(cases, given, strict=True)]

    buffers = {id(each): bridge.upload(each) for each in passed}
    results = bridge.capture(function, passed)([*buffers.values()])
    after = [[buffers[id(each)] for each in tree_leaves(case.arguments) if id(each) in buffers] for case in cases]
    return tree_map_only(hcq.Buffer, bridge.download, [*zip(results, after, strict=True)])


def is_whole(tensor):
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def plain(result):
    return [*map(plain, result)] if isinstance(result, list | tuple) else result


def eager(case):
    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if is_whole(tensor) else tensor

    args, keywords = arguments = tree_map_only(torch.Tensor, copy, case.arguments)
    result = plain(case.function(*args, **keywords))
    return result, [each for each in tree_leaves(arguments) if torch.is_tensor(each) and is_whole(each)]


def failures(bridge, cases):
    """An error of a batch is put down to single samples, and stands if none of them has it."""
    try:
        results = run(bridge, cases)
    except Exception as error:
        if len(cases) == 1:
            return [f"{cases[0].label}: {type(error).__name__}: {error}"]
        return [failure for case in cases for failure in failures(bridge, [case])] or [f"together: {error!r}"]
    found = []
    for case, result in zip(cases, results, strict=True):
        # Some of the CPU's kernels keep a sum in half precision, and a GPU's do not.
        if (problem := difference(result, eager(case), case)) and (
            not case.tolerance or differs_from_wide(result, case)
        ):
            found.append(f"{case.label}: {problem}")
    return found


def differs_from_wide(result, case):
    wide = tree_map_only(
        torch.Tensor, lambda each: each.float() if each.dtype in HALVES else each, (result, case.arguments)
    )
    return difference(wide[0], eager(case._replace(arguments=wide[1])), case)


def difference(result, expected, case):
    try:
        return torch.testing.assert_close(result, expected, equal_nan=True, **case.tolerance)
    except AssertionError as error:
        return str(error)


def check_all(bridge, cases):
    found = [each for start in range(0, len(cases), BATCH) for each in failures(bridge, cases[start : start + BATCH])]
    assert not found, "\n".join(found)
