"""A user's kernel as `block=`: exact on any call, checked, and measured by `cp-kernels check --block`."""

import json
import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cp_kernels
from cp_kernels import cli, register_block
from cp_kernels.blocks import registry
from cp_kernels.runtime import programs
from tests import cases
from tests.cases import Case
from tests.ranks import make_mesh, run_ranks


@pytest.fixture(autouse=True)
def _forget_the_kernels():
    with mock.patch.dict(registry.REGISTERED):
        yield
    programs.forget()


def _scores(q, k, causal, scale):
    assert not causal or q.shape[1] == k.shape[1]
    assert q.stride(3) == k.stride(3) == 1
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), _for_each_head(k, q)) * scale
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf) if causal else scores


def _for_each_head(x, q):
    return x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2)


def forward(q, k, v, *, causal, scale):
    scores = _scores(q, k, causal, scale)
    out = torch.einsum("bhqk,bkhd->bhdq", scores.softmax(-1), _for_each_head(v, q)).contiguous()
    return out.permute(0, 3, 1, 2).to(q.dtype), scores.logsumexp(-1).mT.contiguous()  # in unusual strides


def backward(dout, q, k, v, out, lse, *, causal, scale):
    weights, dout = (_scores(q, k, causal, scale) - lse.mT[..., None]).exp(), dout.float()
    products = torch.einsum("bqhd,bkhd->bhqk", dout, _for_each_head(v, q))
    dscores = weights * (products - (out * dout).sum(-1).mT[..., None]) * scale
    dq = torch.einsum("bhqk,bkhd->bqhd", dscores, _for_each_head(k, q))
    dk, dv = (torch.einsum("bhqk,bqhd->bkhd", *pair) for pair in ((dscores, q.float()), (weights, dout)))
    return dq.to(q.dtype), *(x.unflatten(2, (k.shape[2], -1)).sum(3).to(q.dtype) for x in (dk, dv))


# With whether the kernel gets any block.
CALLS = [
    (Case(kv_heads=2, head_dim=5, value_dim=7, strides="every_other"), True),
    (Case(length=40, causal=True, layout="balanced", dtype=torch.bfloat16, sinks=True), True),
    (Case(length=37, mask=cases.PREFIX, cu_seqlens=(0, 15, 37)), True),
    (Case(length=37, window=(9, 3)), True),
    (Case(length=300, batch=1, heads=2, key_mask="right_padding"), True),
    (Case(key_mask="per_head"), False),
    (cases.EVERYTHING.but(dropout=0.2), False),
]


def _check(mesh):
    for own_backward in (None, mock.Mock(wraps=backward)):
        register_block("mine", own_forward := mock.Mock(wraps=forward), own_backward)
        for case, is_used in CALLS:
            functions = [function for function in (own_forward, own_backward) if function]
            for function in functions:
                function.reset_mock()
            cases.check_case(case.but(block="mine"), mesh)
            assert mesh or [function.called for function in functions] == [is_used] * len(functions), case


def test_it_is_exact_and_gets_the_blocks_that_it_can_express():
    _check(None)


def _on_two_ranks():
    _check(ring := make_mesh(2, 1))
    cases.check_case(CALLS[1][0].but(block="mine"), make_mesh(1, 2))

    register_block("mine", _changed(lambda out, lse: (out, lse.mT if dist.get_rank() else lse)))
    x = torch.randn(1, 8, 2, 8)
    with pytest.raises(ValueError, match='block="mine" returned lse') if dist.get_rank() else nullcontext():
        cp_kernels.attention(x, x, x, mesh=ring, block="mine")
    with pytest.raises(RuntimeError, match=r"the previous call failed on ranks \[1\]"):
        cp_kernels.attention(x, x, x, mesh=ring)
    cases.check_case(Case(), ring)


def test_across_ranks():
    run_ranks(2, _on_two_ranks)


def _changed(change):
    return lambda *args, **kwargs: change(*forward(*args, **kwargs))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([_changed(lambda out, lse: out)], r'forward of block="mine" returned Tensor; .* \(out, lse\)'),
        ([_changed(lambda out, lse: (out, None))], r"returned \['Tensor', 'NoneType'\]"),
        ([_changed(lambda out, lse: (out.double(), lse))], 'block="mine" returned out as torch.float64'),
        ([_changed(lambda out, lse: (out, lse.mT))], r"lse as torch.float32 of shape \(2, 4, 22\)"),
        ([_changed(lambda out, lse: (out, lse.half()))], "lse as torch.float16"),
        ([forward, lambda dout, q, *_, **__: (q, q, q)], r'backward of block="mine" returned dk .* \(2, 22, 2, 16\)'),
    ],
)
def test_a_wrong_result_names_the_kernel(functions, message):
    register_block("mine", *functions)
    with pytest.raises((TypeError, ValueError), match=message):
        cases.run_case(Case(block="mine", kv_heads=2))


def test_a_result_that_is_an_input_is_not_overwritten():
    register_block("values", lambda q, k, v, **_: (v, q.new_zeros(()).expand(q.shape[:3])))
    x = torch.randn(1, 8, 2, 8)
    assert cp_kernels.attention(x, x, x, block="values").data_ptr() != x.data_ptr()


def test_names(monkeypatch):
    for name in ("auto", "flash", "sage", "", None):
        with pytest.raises(ValueError, match="a string other than auto, cudnn"):
            register_block(name, forward)
    with pytest.raises(TypeError, match="needs a function"):
        register_block("mine", forward, "backward")
    x = torch.randn(1, 8, 2, 8)
    for name in ("sage", "flash-fp8"):
        with pytest.raises(ValueError, match=f'block="{name}" cannot take this call: it needs a CUDA device'):
            cp_kernels.attention(x, x, x, block=name)

    right = cp_kernels.attention(x, x, x)
    register_block("Mine", _changed(lambda out, lse: (2 * out, lse)))
    assert torch.equal(cp_kernels.attention(x, x, x), right)
    monkeypatch.setenv("CP_KERNELS_BLOCK", "Mine")
    torch.testing.assert_close(cp_kernels.attention(x, x, x), 2 * right)
    register_block("Mine", forward)
    torch.testing.assert_close(cp_kernels.attention(x, x, x), right)


def rounding_to_fp8(q, k, v, **options):
    return forward(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (q, k, v)), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="these kernels are plain torch")
@pytest.mark.parametrize(
    ("functions", "status"),
    [
        ([forward, backward], "passed"),
        ([rounding_to_fp8], "inexact"),
        ([_changed(lambda out, lse: (out, lse / math.log(2)))], "failed"),
        ([_changed(lambda out, lse: (out, lse.mT))], "failed"),
    ],
)
def test_the_check_measures_its_error(functions, status, capsys):
    register_block("mine", *functions)
    assert cli.main(["check", "--block", "mine", "--json"]) == (status == "failed")
    results = json.loads(capsys.readouterr().out)["results"]
    assert [row["status"] for row in results] == [status] * 6


def test_the_check_imports_a_users_file(tmp_path, capsys):
    (path := tmp_path / "kernel.py").write_text(
        f"import cp_kernels\nfrom {__name__} import rounding_to_fp8\ncp_kernels.register_block('q', rounding_to_fp8)"
    )
    for arguments, message in (([], "pass the file that registers it"), (["--import", "lost.py"], "FileNotFoundError")):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["check", "--block", "q", *arguments])
        assert message in capsys.readouterr().err
    assert cli.main(["check", "--block", "q", "--import", str(path)]) == 0
    assert "0 passed, 6 inexact, 0 failed" in capsys.readouterr().out
