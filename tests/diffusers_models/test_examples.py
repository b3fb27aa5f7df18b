"""The programs in examples/ that use diffusers."""

import io
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
import transformers
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import cp_kernels
from cp_kernels.integrations.diffusers import masks
from tests.diffusers_models.zoo import QWEN, build
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]


def _run(script, *arguments, **environment):
    """Its exit status and what it printed, on ranks that are already connected."""
    os.environ.update(environment, LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    sys.argv = [script, *map(str, arguments)]
    program = runpy.run_path(str(ROOT / "examples" / script))
    with redirect_stdout(io.StringIO()) as printed:
        return program["main"](), printed.getvalue()


@pytest.mark.slow
def test_the_demo_under_torchrun_with_the_triton_kernels():
    pytest.importorskip("triton")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {"TRITON_INTERPRET": "1", "CP_KERNELS_OPS": "triton", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [*torchrun, "--nproc-per-node=3", ROOT / "examples" / "demo.py"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("ops=triton") == result.stdout.count(" ok\n") == 3


def test_the_demo():
    status, printed = run_ranks(4, _run, "demo.py")[0]
    assert status == 0 and printed.count(" ok\n") == printed.count("block=native (CPU flash) ops=cpp") == 3
    ulysses, *rings = re.findall("schedule: (.*)", printed)
    assert ulysses.startswith("Ulysses")
    assert rings == ["ring (own keys, then 1 + 1 + 1 peers)", "staged (own keys, then 3 peers)"]


def _demo_without_the_padding_mask():
    masks.sharded_mask = lambda *_: {}
    return _run("demo.py")


@pytest.mark.extended
def test_the_demo_fails_when_attention_is_wrong():
    status, printed = run_ranks(2, _demo_without_the_padding_mask)[0]
    assert status == 1 and printed.count("TOO LARGE") == 3


def _save_a_tiny_pipeline(folder):
    """With text encoders, as a real one has."""
    pipe = runpy.run_path(str(ROOT / "examples" / "diffusers_offload.py"))["tiny_pipeline"]()
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=7)
    sizes = {"vocab_size": 4, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, intermediate_size=8))
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=4, d_model=32, num_layers=1, d_ff=8))
    pipe.register_modules(text_encoder=clip, text_encoder_2=t5, tokenizer=tokenizer, tokenizer_2=tokenizer)
    pipe.save_pretrained(folder)


@pytest.mark.parametrize("from_folder", [False, True])
def test_inference_with_offloading(from_folder, tmp_path):
    if from_folder:
        _save_a_tiny_pipeline(tmp_path)
    model = [tmp_path, "--size=30"] if from_folder else []
    _, printed = run_ranks(2, _run, "diffusers_offload.py", *model, "--steps=2", "--output", tmp_path / "out.png")[0]
    assert "30x30 image on 2 ranks" in printed and (tmp_path / "out.png").exists()


def _video(*arguments):
    return _run("text_to_video.py", *arguments, RANK=str(dist.get_rank()))


def _save_a_tiny_wan(folder):
    pipe = runpy.run_path(str(ROOT / "examples" / "text_to_video.py"))["tiny_pipeline"]()
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=4, d_model=32, num_layers=1, d_ff=8))
    pipe.register_modules(
        text_encoder=encoder, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    )
    pipe.save_pretrained(folder)


@pytest.mark.parametrize("from_folder", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_text_to_video(from_folder, tmp_path):
    if from_folder:
        _save_a_tiny_wan(tmp_path)
    model = [tmp_path, "--height=48", "--width=32", "--num-frames=5", "--num-inference-steps=2"] if from_folder else []
    (_, first), (_, second) = run_ranks(2, _video, *model, "--output", tmp_path / "out.gif")
    assert "5 frames of 32x48 from 2 ranks" in first and not second
    with Image.open(tmp_path / "out.gif") as video:
        assert video.size == (32, 48) and video.n_frames == 5


def _train(*arguments):
    launcher = {"RANK": str(dist.get_rank()), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with patch.object(cp_kernels, "parallelize", side_effect=cp_kernels.parallelize) as parallelize:
        result = _run("diffusers_lora.py", *arguments, **launcher)
    parallelize.assert_called_once()
    return result


@pytest.mark.parametrize("from_folder", [False, True])
def test_lora_training(from_folder, tmp_path):
    if from_folder:
        build(QWEN).save_pretrained(tmp_path / "transformer")
    model = [tmp_path] if from_folder else []
    _, printed = run_ranks(2, _train, *model, "--steps=2", "--output", tmp_path / "lora")[0]
    assert "step 1: loss" in printed and "validation: latents of shape (1, 81," in printed and "nan" not in printed
    assert (tmp_path / "lora" / "pytorch_lora_weights.safetensors").exists()
