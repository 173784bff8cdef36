import pytest
import torch
from torch.export import Dim

EXACT = {"rtol": 0, "atol": 0}
on_amd, on_nvidia = (pytest.mark.parametrize("arch", [each]) for each in ("gfx1100", "sm_90"))


def awkward(shape, dtype):
    """With many ties, and the values at the ends of the dtype and around zero."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        tiny = limits.tiny * limits.eps
        values = [0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, tiny, -tiny, 1, 1 + limits.eps, -1]
    else:
        limits = torch.iinfo(dtype)
        values = [0, 1, limits.max - 1, limits.max // 2, limits.max // 2 + 1, *([2**31, 2**32] * (limits.bits == 64))]
    return torch.tensor([*values, limits.min, limits.max], dtype=dtype)[torch.randint(len(values) + 2, shape)]


@pytest.mark.parametrize(
    ("arch", "dtypes"),
    [("gfx1100", [torch.float32, torch.int64]), ("sm_90", [torch.float64, torch.bfloat16])],
)
def test_the_order_is_eagers_for_ties_nan_and_signed_zeros(check, dtypes):
    def sort(tensors):
        results = [each.sort(stable=True, descending=bool(index % 2)) for index, each in enumerate(tensors)]
        return [(values.view(torch.uint8), positions) for values, positions in results]

    check(sort, [awkward((3, 150), dtype) for dtype in dtypes], **EXACT)


@on_nvidia
def test_any_axis_and_shapes_with_little_to_sort(check):
    def sort(x):
        flat = x[0].t().sort().values.t().view(-1)  # which needs eager's strides
        return flat, x.topk(2, 1, largest=False), x[0, 0, 0].sort(), x[:0].sort(), x.topk(0)

    check(sort, torch.randn(5, 3, 4), **EXACT)


@on_amd
def test_one_graph_serves_every_length(check):
    lengths = {0: Dim("batch", max=4), 1: Dim("length", min=3, max=700)}
    others = [(torch.randn(shape),) for shape in [(1, 3), (4, 700), (3, 32), (2, 33), (2, 129), (0, 5)]]
    check(
        lambda x: (x.argsort(), x.topk(3).indices),
        torch.randn(2, 50),
        others=others,
        dynamic_shapes=(lengths,),
        **EXACT,
    )


@on_nvidia
def test_selecting_by_rank(check):
    def select(x):
        return x.kthvalue(3), x.median(1), x.nanmedian(1, keepdim=True)

    holes = torch.randn(4, 6)
    holes[1, 2] = holes[2, 1] = holes[2, 4] = torch.nan
    check(select, holes, **EXACT)


@on_nvidia
def test_the_nucleus_of_a_vocabulary(check):
    def nucleus(weights):
        ordered, tokens = weights.sort(descending=True, stable=True)
        sums = ordered.cumsum(-1)
        return tokens, sums, torch.searchsorted(sums, sums[:, -1:] * 0.75), weights.topk(50).values

    # Small integers, so that the sums do not depend on their order.
    check(nucleus, (torch.randn(1, 50_257) * 2).exp().clamp(max=5000).round(), **EXACT)


@on_amd
def test_searching(check):
    def search(rows, values, sorter):
        ordered = rows.gather(-1, sorter)
        return torch.searchsorted(rows, values, sorter=sorter, right=True), torch.searchsorted(ordered[1], values)

    rows = torch.randint(5, (2, 9)).float()
    check(search, rows, torch.tensor([[-1, 2, torch.nan], [3, 3.5, torch.inf]]), rows.argsort(), **EXACT)
