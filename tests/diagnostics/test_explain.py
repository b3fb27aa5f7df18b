"""`cp-kernels explain`: what it prints. tests/simulated/test_auto.py compares that with real calls."""

import pytest

from cp_kernels import cli
from cp_kernels.plan.gpus import gpu_named

SHAPE = ["--tokens", "131072", "--heads", "32", "--kv-heads", "8", "--causal"]


def printed(capsys, *options):
    assert cli.main(["explain", *options]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_documents_on_two_nodes(capsys):
    text = printed(capsys, "--gpu", "H100", "--ranks", "16", *SHAPE, "--documents", "12", "--head-dim", "320")
    assert "16 x H100" in text and "mesh ring 2 x ulysses 8" in text and "block native (efficient)" in text
    assert "triton: it takes head sizes up to 256, not 320" in text and "flash (flash-attn 4): " in text
    # 8,192 tokens of 7/8 of the heads of q, k, v and out, in 2 bytes.
    assert f"{8192 * 7 * (4 + 1 + 1 + 4) * 320 * 2 / 2**20:.1f} MiB in Ulysses" in text


def test_one_document_is_a_plain_causal_call(capsys):
    text = printed(capsys, "--gpu", "B200", *SHAPE, "--documents", "1", "--inference")
    assert "block cudnn order Any other, on Blackwell" in text and "backward" not in text


@pytest.mark.parametrize(
    ("text", "name", "gibibytes"),
    [
        (" h100 ", "H100", 80),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("NVIDIA A100-SXM4-40GB", "A100", 40),
        ("rtx4090", "RTX 4090", 24),
        ("NVIDIA GeForce RTX 5090", "RTX 5090", 32),
        ("rtx_pro_6000", "RTX PRO 6000", 96),
    ],
)
def test_names_as_people_type_them(text, name, gibibytes):
    assert (gpu_named(text).name, gpu_named(text).memory >> 30) == (name, gibibytes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "RTX A1000"], "must name one of A100, "),
        (["--gpu", "H100 or B200"], "must name one of"),
        (["--gpu", "H100", "--ranks", "2048"], "--ranks is 2048"),
        (["--gpu", "H100", "--kv-heads", "5"], "it must divide --heads"),
    ],
)
def test_refusals(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["explain", *SHAPE, *options])
    assert message in capsys.readouterr().err
