"""The manual's scripts run, its lists are current, and the messages and links that it gives exist."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import cp_kernels
from tests import model_lists
from tests.install.interface import public_objects
from tests.ranks import run_ranks
from tests.transformers_models.zoo import build

ROOT = Path(__file__).parent.parent
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
WORDS = ["?", "a", "red", "fox"]


def scripts_of(page):
    """Blocks marked `python` are whole scripts, and those marked `py` are fragments."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def torchrun(folder, name, *arguments):
    """Run a script of the README in `folder` by the command in its first line, and return what it printed."""
    (script,) = (each for each in scripts_of(README) if name in each.partition("\n")[0].split())
    (folder / name).write_text(script)
    _, program, *command = shlex.split(script.partition("\n")[0])
    assert program == "torchrun" and len(command[command.index(name) + 1 :]) == len(arguments)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    result = subprocess.run(
        [*launcher, *command[: command.index(name) + 1], *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _run_unsharded(folder, name, *arguments):
    """Run the script that `torchrun` saved, on the CPU and without `parallelize`. It writes to `folder / "stock"`."""
    import datasets

    dist.destroy_process_group()
    sys.argv, datasets.config.HF_DATASETS_CACHE = [name, *arguments], folder / "cache"
    datasets.config.HF_HUB_OFFLINE = True
    (folder / "stock").mkdir()
    with (
        chdir(folder / "stock"),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(dist, "get_rank", lambda: 0),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(cp_kernels, "parallelize") as parallelize,
    ):
        runpy.run_path(str(folder / name))
    parallelize.assert_called_once()


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "?", "eos_token": "?"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64, **special)


def _tiny_pipeline():
    sizes = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8, "caption_projection_dim": 16}
    sizes |= {"joint_attention_dim": 16, "pooled_projection_dim": 16, "in_channels": 4, "out_channels": 4}
    config = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, projection_dim=8, num_hidden_layers=2, num_attention_heads=2
    )
    return diffusers.StableDiffusion3Pipeline(
        diffusers.SD3Transformer2DModel(sample_size=14, **sizes),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, latent_channels=4, shift_factor=0.0),
        *[transformers.CLIPTextModelWithProjection(config), _tokenizer()] * 2,
        transformers.T5EncoderModel(transformers.T5Config(vocab_size=4, d_model=16, num_layers=1, d_ff=8, num_heads=1)),
        _tokenizer(),
    )


@pytest.mark.extended
def test_the_readme_generates_the_unsharded_image(tmp_path):
    torch.manual_seed(0)
    _tiny_pipeline().save_pretrained(tmp_path / "model")
    arguments = tmp_path, "generate.py", str(tmp_path / "model"), "a red fox"
    torchrun(*arguments)
    run_ranks(1, _run_unsharded, *arguments, nccl_rules=False)
    image, right = (np.asarray(Image.open(each / "image.png"), float) for each in (tmp_path, tmp_path / "stock"))
    assert np.abs(image - right).mean() < 0.01 * right.std()


@pytest.mark.extended
def test_the_readme_trains_to_the_unsharded_weights(tmp_path):
    pytest.importorskip("trl")
    for part in (build(), _tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = [json.dumps({"text": " ".join(WORDS[1:] * count)}) for count in (3, 5, 8)]
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    arguments = tmp_path, "train.py", str(tmp_path / "model"), str(tmp_path / "data.jsonl")
    torchrun(*arguments)
    run_ranks(1, _run_unsharded, *arguments, nccl_rules=False)
    first, tuned, right = (
        torch.cat([x.flatten() for x in load_file(tmp_path / folder / "model.safetensors").values()])
        for folder in ("model", "tuned", "stock/tuned")
    )
    assert (tuned - right).norm() < 0.01 * (right - first).norm()


@pytest.mark.extended
def test_the_readme_verifies_a_model_of_ones_own(tmp_path):
    assert torchrun(tmp_path, "own_model.py").count("sharded against unsharded: ok") == 2


def _run_script(script):
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        exec(script, {"__name__": "__main__"})  # the ranks have their group already


@pytest.mark.parametrize(
    "script", [pytest.param(script, id=page.stem) for page in MANUAL for script in scripts_of(page)]
)
def test_a_script_of_the_manual_runs_on_two_ranks(script):
    run_ranks(2, _run_script, script)


def test_the_lists_of_models_are_current():
    pins = (ROOT / "requirements-dev.txt").read_text().split()
    if any(f"{name}=={version(name)}" not in pins for name in ("diffusers", "transformers")):
        pytest.skip("the page lists the models of the pinned releases")
    assert model_lists.PAGE.read_text(encoding="utf-8") == model_lists.page(), "run python -m tests.model_lists"


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    names = {name.rpartition(".")[2] for name in public_objects() if not name.startswith("Report")}
    assert names - words == set()


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("cp_kernels/**/*.py"))
    cells = re.findall(r"^\| (`.+?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = re.findall("`([^`]+)`", " ".join(cells))
    assert quoted
    assert [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_code_names_pages_that_exist():
    files = [path for folder in ("bench", "cp_kernels", "examples") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_changelog_has_this_release():
    assert f"\n## {cp_kernels.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
