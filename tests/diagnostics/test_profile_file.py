"""A profile's file. `profile-version-1.json` is as `cp-kernels tune` wrote it: every later release must open it."""

import json
from dataclasses import astuple
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

import cp_kernels
from cp_kernels.profile import active, file
from cp_kernels.profile.records import Shape
from tests.diagnostics.profiles import in_environment

SAVED = Path(__file__).with_name("profile-version-1.json")
TEXT = SAVED.read_text()
_ABSENT = object()


def changed(*place, to):
    data = json.loads(TEXT)
    holder = reduce(getitem, place[:-1], data)
    holder[place[-1]] = to
    if to is _ABSENT:
        del holder[place[-1]]
    return json.dumps(data)


def test_the_saved_profile_opens():
    profile, data = file.load(SAVED), json.loads(TEXT)
    assert profile.machine == (("AMD EPYC",), "gloo", 2, 2)
    assert profile.shape == Shape(1024, 1, 8, 8, 128, "float32", causal=True)
    assert [block.kernel for block in profile.blocks] == ["native (CPU flash)", "native (plain torch)"]
    assert (profile.schedule(2, 1), profile.schedule(1, 2)) == ("staged", "auto")
    assert profile.rates.flop_rate == data["rates"]["flop_rate"]
    assert profile.link("ulysses", False, "gloo").rate == data["links"][1]["rate"]
    assert profile.link("ring", True, "gloo") is None and profile.link("ring", False, "nccl") is None


def test_what_is_written_reads_back(tmp_path):
    (path := tmp_path / "again.json").write_text(file.dumps(profile := file.load(SAVED), {"torch": "2"}))
    assert astuple(file.load(path)) == astuple(profile)


SPELLINGS = {
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": TEXT.encode("utf-16"),
    "sorted keys": json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    "a count as a float": changed("machine", "ranks", to=2.0).encode(),
    "no null": changed("shape", "window", to=_ABSENT).encode(),
    "a note": changed("note", to="from the new cluster").encode(),
    "a typed word": changed("meshes", 0, "schedule", to=" Staged").encode(),
    "a typed name": changed("blocks", 0, "kernel", to="native  (cpu flash) ").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_is_the_same_profile(spelling, tmp_path):
    (path := tmp_path / "copy.json").write_bytes(SPELLINGS[spelling])
    assert file.load(path).digest == file.load(SAVED).digest


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "it is not JSON"),
        (TEXT[:300], "it is not JSON"),
        ("[" * 100_000, "it is not JSON"),
        (" " * (1 << 21), "far larger"),
        ("[]", 'it has no "format"'),
        (changed("format", to="chrome trace"), 'format is "chrome trace"'),
        (changed("version", to=file.VERSION + 1), f"this release of cp-kernels reads up to {file.VERSION}"),
        (changed("version", to=True), "version is true"),
        (TEXT.replace('"batch": 1', '"batch": 1, "batch": 2'), 'it gives "batch" twice'),
        (changed("rates", to=_ABSENT), "rates is missing"),
        (changed("rates", "flop_rate", to=float("nan")), "rates.flop_rate is NaN"),
        (changed("links", 1, "rate", to=0), "links[1].rate is 0"),
        (changed("links", 0, "rate", to="1,5"), 'links[0].rate is "1,5"'),
        (changed("shape", "heads", to=2.5), "shape.heads is 2.5"),
        (changed("shape", "causal", to="false"), 'shape.causal is "false"'),
        (changed("blocks", to={}), "blocks is {}; it must be a list"),
        (changed("machine", "devices", to=[]), "machine.devices is empty"),
        (changed("meshes", 2, "schedule", to="fast"), 'meshes[2].schedule is "fast"; it must be "auto" or'),
        (changed("meshes", 0, "ring", to=3), "meshes[0] is 3 x 1"),
    ],
    ids=lambda value: value if len(value) < 60 else "text",
)
def test_a_broken_profile_is_refused_by_name(text, fault):
    x = torch.ones(1, 2, 1, 8)
    with in_environment(text) as path, pytest.raises(ValueError) as caught:
        cp_kernels.attention(x, x, x)
    assert f"CP_KERNELS_PROFILE names {path}" in str(caught.value) and fault in str(caught.value)


def test_the_variable_as_people_set_it(tmp_path, monkeypatch):
    (path := tmp_path / "mine.json").write_text(TEXT)
    monkeypatch.setenv("HOME", str(tmp_path))
    for value in (f" {path} ", "~/mine.json"):
        monkeypatch.setenv(active.VARIABLE, value)
        assert active.fact() == file.load(SAVED).digest
    path.write_text("half writ")  # as by another tuning, under a running job
    assert active.fact() == file.load(SAVED).digest
    for value in ("", " "):
        monkeypatch.setenv(active.VARIABLE, value)
        assert active.named() is None
    for value in (tmp_path, tmp_path / "missing.json"):
        monkeypatch.setenv(active.VARIABLE, str(value))
        with pytest.raises(ValueError, match="it cannot be read"):
            active.named()
