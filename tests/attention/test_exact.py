"""Outputs and gradients against the unsharded fp64 computation, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint

import cp_kernels
from cp_kernels import Sharding, ops
from cp_kernels.diagnostics.reference import error_ratios, reference_attention
from tests import cases
from tests.cases import Case, check_case, run_case, whole_inputs
from tests.choices import IN_GROUPS, Choice
from tests.marks import extended, slow
from tests.ranks import make_mesh, run_ranks


def check_cases(ring, degree, some_cases):
    # Memory that nothing wrote is then NaN.
    torch.use_deterministic_algorithms(True)
    mesh = make_mesh(ring, degree)
    for case in some_cases:
        check_case(case, mesh)


def check_large_scores(mesh):
    """Each query then takes one key whole, so dV is a sum of rows of dout, and as exact as they are."""
    sharding = Sharding.contiguous(37, mesh)
    for head_dim, causal, dropout in ((16, False, 0.0), (24, True, 0.0), (64, False, 1e-12)):  # the last: plain torch
        (query, key, value, dout), _ = whole_inputs(Case(length=37, head_dim=head_dim, seed=2))
        whole = [x.double().requires_grad_() for x in (300 * query, 300 * key, value)]
        local = [sharding.split(x.detach().float()).requires_grad_() for x in whole]
        reference_attention(*whole, causal=causal)[0].backward(dout.double())
        cp_kernels.attention(*local, sharding=sharding, causal=causal, dropout=dropout).backward(sharding.split(dout))
        torch.testing.assert_close(sharding.gather(local[2].grad), whole[2].grad.float())


def check_every_case(ring, degree):
    check_cases(ring, degree, [*cases.ALL, *cases.DROPOUT, *cases.INFERENCE, *cases.FEW_KEYS])
    check_large_scores(make_mesh(ring, degree))


@pytest.mark.parametrize(("ring", "degree"), [(1, 1), (3, 1), (1, 2), *extended((2, 2)), *slow((1, 4))])
def test_every_case(ring, degree):
    run_ranks(ring * degree, check_every_case, ring, degree)


@pytest.mark.extended
def test_every_case_staged():
    every_case = [*cases.ALL, *cases.DROPOUT, *cases.INFERENCE, *cases.FEW_KEYS]
    run_ranks(4, check_cases, 4, 1, [case.but(schedule="staged") for case in every_case])


def check_in_groups(ring, degree, choice):
    # One head's padded record is as large as a whole token of the third case, which must not pass for it.
    shapes = [Case(heads=24, batch=1), Case(heads=10, kv_length=5), Case(batch=1, head_dim=2)]
    shapes += [Case(heads=12, kv_heads=3, kv_length=9, key_mask="bool", dtype=torch.bfloat16, bias=(False, False))]
    shapes += [Case(heads=8, kv_heads=2, length=n, kv_length=5 - n, key_mask="bool") for n in (0, 5)]
    with choice.forced():
        check_cases(ring, degree, [*cases.HEADS, *cases.SCORES, *cases.DROPOUT, *cases.INFERENCE, *shapes])


@pytest.mark.parametrize(
    ("ring", "degree", "choice"),
    [
        (1, 3, IN_GROUPS),
        *extended((3, 1, Choice(ring_groups=2, key_parts=2)), (2, 2, IN_GROUPS)),
        *slow((4, 1, IN_GROUPS)),
    ],
)
def test_heads_in_groups(ring, degree, choice):
    run_ranks(ring * degree, check_in_groups, ring, degree, choice)


@pytest.mark.parametrize("name", ["cpp", *extended("triton", "torch")])
def test_every_kind_of_fused_op(name):
    if name == "triton" and torch.cuda.is_available():
        pytest.skip(ops.why_not(name, torch.device("cpu")))
    some_cases = [cases.EVERYTHING.but(dtype=torch.bfloat16, ops=name), Case(strides="every_other", ops=name)]
    run_ranks(4, check_cases, 2, 2, some_cases)
    run_ranks(
        3,
        check_cases,
        3,
        1,
        [
            Case(heads=2, dtype=torch.bfloat16, training=training, ops=name, schedule="staged")
            for training in (False, True)
        ],
    )


def test_long_windows_are_cut_into_bands():
    check_case(Case(length=1500, batch=1, heads=1, window=(900, 40), key_mask="bool"))
    check_case(Case(length=700, batch=1, heads=2, kv_heads=1, window=(300, 0), softcap=3.0))


def bf16_error(world, schedule="ring"):
    case = Case(length=512, batch=1, heads=4, head_dim=64, dtype=torch.bfloat16, training=False, schedule=schedule)
    exact, _ = reference_attention(*(x.double() for x in whole_inputs(case)[0][:3]))
    return (run_case(case, make_mesh(world))["out"] - exact).norm().item()


def test_bf16_error_does_not_grow_with_the_ring():
    one, two, eight = (run_ranks(world, bf16_error, world)[0] for world in (1, 2, 8))
    assert max(eight, run_ranks(8, bf16_error, 8, "staged")[0]) <= 1.05 * two
    assert eight <= 1.5 * one


def check_groups_apart_from_global_ranks():
    rank = dist.get_rank()
    for name in ("ring", "ulysses"):  # the groups are ranks (0, 2) and (1, 3), each with data of its own
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=(name, "data"))
        check_case(cases.EVERYTHING.but(seed=rank % 2), mesh)
    check_case(cases.EVERYTHING, init_device_mesh("cpu", (2, 2), mesh_dim_names=("ulysses", "ring")))
    check_case(cases.EVERYTHING, init_device_mesh("cpu", (4,)))
    with pytest.raises(ValueError, match="must ascend"):
        Sharding.contiguous(8, DeviceMesh("cpu", [[0, 3], [2, 1]], mesh_dim_names=("ring", "ulysses")))


def test_groups_apart_from_global_ranks():
    run_ranks(4, check_groups_apart_from_global_ranks)


def check_checkpointing():
    mesh = make_mesh(2, 2)

    def checkpointed(*tensors, **options):
        return checkpoint(cp_kernels.attention, *tensors, use_reentrant=False, **options)

    check_case(cases.EVERYTHING, mesh, checkpointed)

    # Two calls of other shapes on other meshes, both forwards before either backward.
    pending = []
    for case, case_mesh in ((Case(heads=3, length=9), mesh), (Case(heads=8, length=14), make_mesh(4, 1))):
        (*inputs, dout), _ = whole_inputs(case)
        leaves, sharding = [x.requires_grad_() for x in inputs], Sharding.balanced(case.length, case_mesh)

        def attend(*local, sharding=sharding):
            return cp_kernels.attention(*local, sharding=sharding, causal=True)

        out = sharding.gather(checkpoint(attend, *map(sharding.split, leaves), use_reentrant=True))
        pending.append((leaves, out, dout))
    sum((out * dout).sum() for _, out, dout in pending).backward()
    for leaves, out, dout in pending:
        for leaf in leaves:  # the mean over the ranks is the unsharded gradient
            dist.all_reduce(leaf.grad)
        results = {"out": out.detach()} | {name: x.grad / 4 for name, x in zip(("dq", "dk", "dv"), leaves, strict=True)}
        assert all(ratio <= 1 for ratio in error_ratios(results, *leaves, dout, causal=True).values())


def test_checkpointing_and_interleaved_calls():
    run_ranks(4, check_checkpointing)


def check_lengths_that_change_on_one_rank_only():
    mesh = make_mesh(2)
    for length in (9, 10, 9):  # (5, 4), then (5, 5)
        check_case(Case(length=length, layout="asked"), mesh)


def test_lengths_that_change_on_one_rank_only():
    run_ranks(2, check_lengths_that_change_on_one_rank_only)


def test_autocast_casts_the_inputs_but_not_the_arithmetic():
    case = Case(softcap=2.0)
    (query, key, value, _), _ = whole_inputs(case)
    with torch.autocast("cpu", torch.bfloat16):
        out = cp_kernels.attention(query, key.bfloat16(), value, softcap=2.0)
    assert torch.equal(out, cp_kernels.attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), softcap=2.0))


@pytest.mark.parametrize("case", [Case(kv_length=1), Case(window=(0, 0)), Case(kv_length=1, softcap=2.0)], ids=str)
def test_a_querys_only_key_gives_gradients_of_exactly_zero(case):
    results = run_case(case)
    assert not results["dq"].any() and not results["dk"].any()


def test_the_output_is_no_view():
    x = torch.randn(1, 8, 2, 16, requires_grad=True)
    out = cp_kernels.attention(x, x, x)
    out += 1  # which autograd refuses for a view made inside a Function
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_lazily_negated_input():
    x = torch.randn(1, 9, 2, 8, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(cp_kernels.attention(x, x, x, causal=True), reference_attention(x, x, x, causal=True)[0])


def test_reference_is_torchs_attention():
    (query, key, value, _), options = whole_inputs(Case(kv_heads=2, kv_length=30, causal=True, dtype=torch.float64))
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reference_attention(query, key, value, **options)[0], expected.transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_comparison_notices_one_lost_key(dtype):
    case = Case(length=64, dtype=dtype)
    tensors, _ = whole_inputs(case)
    ratios = error_ratios(run_case(case), *tensors, key_mask=torch.arange(64).expand(2, 64) != 63)
    assert all(ratios[name] > 1 for name in ("out", "dq", "dk", "dv"))
