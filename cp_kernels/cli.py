"""The `cp-kernels` command."""

import argparse
import os
import runpy
import sys
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import torch

from cp_kernels.blocks import registry
from cp_kernels.diagnostics import check, display, launch, problem, progress, shared_gpu
from cp_kernels.diagnostics.block_error import measure_block
from cp_kernels.diagnostics.check import Finding, Result
from cp_kernels.diagnostics.environment import environment, settings
from cp_kernels.diagnostics.explain import explain
from cp_kernels.diagnostics.outputs import replace_file, why_not_writable
from cp_kernels.diagnostics.timing import FAILED, UNAVAILABLE
from cp_kernels.diagnostics.tune import tune
from cp_kernels.plan.gpus import Gpu, gpu_named
from cp_kernels.profile import active, file
from cp_kernels.profile.records import Dtype, Shape

_LOCAL_RANKS = 4  # the fewest with a ring that has stages, and a mesh that has both dims
_TUNE_TIMEOUT = 300  # seconds; one step may compile several Triton kernels
_MOST_EXPLAINED_RANKS = 1024
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "explain":
        return _explain(options)
    if launch.under_torchrun() and (fault := launch.launch_problem()):
        _refuse(f"{fault}. Start it with torchrun, or unset LOCAL_RANK to run it alone")
    leads = not launch.under_torchrun() or int(os.environ["RANK"]) == 0
    return _check(options, leads) if options.command == "check" else _tune(options, leads)


def _check(options: argparse.Namespace, leads: bool) -> int:
    as_json, block = options.json, _registered(options.block, options.modules)
    try:
        active.named()
    except ValueError as error:
        _refuse(str(error))
    log = display.console(stderr=as_json, quiet=not leads)
    facts = environment() | settings() if leads else {}
    display.print_facts(log, facts)
    findings = []
    with progress.listening(display.naming(log)):
        for finding in _findings(leads) if block is None else measure_block(block, _own_device()):
            display.print_at_once(log, finding)
            findings.append(finding)
    if leads and as_json:
        print(display.findings_as_json(facts, findings))
    elif leads:
        display.print_findings(log, findings)
    elif (
        block is None and _also_shares_the_gpu()
    ):  # the first rank is still at it, and torchrun ends all when one fails
        return 0
    return int(any(isinstance(finding, Result) and finding.status == FAILED for finding in findings))


def _registered(block: str | None, modules: list[str]) -> str | None:
    """Return the name, once the modules that may register it have run."""
    if modules and block is None:
        _refuse("--import registers a kernel for --block; name it there")
    for module in modules:
        try:
            runpy.run_path(module) if module.endswith(".py") else import_module(module)
        except Exception as error:
            _refuse(f"--import {module} raised {type(error).__name__}: {error}")
    if block not in (None, "auto", *registry.ALL_NAMES):
        _refuse(
            f"--block is {block!r}; it must be one of auto, {', '.join(registry.ALL_NAMES)}. For a kernel of your "
            "own, pass the file that registers it as --import"
        )
    return block


def _own_device() -> torch.device:
    gpus = torch.cuda.device_count()
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")


def _findings(leads: bool) -> Iterator[Finding]:
    gpus = torch.cuda.device_count()
    try:
        yield from launch.on_ranks(check.check_everything, gpus if gpus > 1 else _LOCAL_RANKS, check.TIMEOUT)
    except launch.RanksFailed as failure:
        if not leads:  # the first rank may be waiting for this one
            raise SystemExit(f"cp-kernels: error: {failure}") from None
        yield Result("", failure.doing, "", FAILED, failure.reason)
    if leads and _also_shares_the_gpu():
        yield from _shared_gpu_findings()


def _also_shares_the_gpu() -> bool:
    """Return whether the job has one GPU in all, so that its ranks have not used NCCL between them."""
    on_one_node = not launch.under_torchrun() or os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]
    return on_one_node and torch.cuda.device_count() == 1


def _shared_gpu_findings() -> Iterator[Result]:
    """Yield the results of NCCL between ranks on one GPU. If it cannot start that way, that is no failure."""
    unavailable = partial(Result, "mesh", "nccl", check.SHARED_GPU, UNAVAILABLE)
    if reason := shared_gpu.why_not():
        yield unavailable(reason)
        return
    progress.tell(f"NCCL between {check.SHARED_GPU}")
    try:
        yield from launch.on_local_ranks(check.check_shared_gpu, _LOCAL_RANKS, shared_gpu.TIMEOUT, share_gpu=True)
    except launch.RanksFailed as failure:
        if failure.doing in (launch.STARTING, launch.JOINING):
            yield unavailable(f"NCCL did not start: {failure.reason}")
        else:
            yield Result("mesh", failure.doing, check.SHARED_GPU, FAILED, failure.reason)


def _tune(options: argparse.Namespace, leads: bool) -> int:
    shape, output = _shape(options), Path(os.path.expanduser(options.output))
    if launch.under_torchrun() and options.ranks not in (None, world := int(os.environ["WORLD_SIZE"])):
        _refuse(f"--ranks is {options.ranks}, but torchrun started {world}; leave it out")
    # The other ranks write nothing, and may be on nodes without that folder.
    if leads and (reason := why_not_writable(output)):
        _refuse(f"--output {reason}")
    job, timeout = partial(tune, shape, options.seconds), timedelta(seconds=max(_TUNE_TIMEOUT, options.seconds))
    out, facts = display.console(quiet=not leads), environment() if leads else {}
    display.print_facts(out, facts)
    try:
        with display.progress_bar(display.console(stderr=True, quiet=not leads)):
            (tuning,) = launch.on_ranks(job, options.ranks or torch.cuda.device_count() or 1, timeout)
    except launch.RanksFailed as failure:
        print(f"cp-kernels: error: {failure}. No profile was written", file=sys.stderr)
        return 1
    if not leads:
        return 0
    display.print_tuning(out, tuning)
    text = file.dumps(tuning.profile, facts)
    try:
        replace_file(output, text)
    except OSError as error:
        problem = f"cannot write {output}: {error.strerror}. Any earlier file is unchanged. The new profile is above"
        print(f"{text}cp-kernels: error: {problem}", file=sys.stderr)
        return 1
    display.print_usage(out, tuning, output)
    standings = tuning.blocks.standings + tuning.meshes.standings
    return int(any(standing.status not in ("", UNAVAILABLE) for standing in standings))


def _explain(options: argparse.Namespace) -> int:
    shape, value_dim = _shape(options), options.value_dim or options.head_dim
    if options.ranks > min(shape.tokens, _MOST_EXPLAINED_RANKS):
        _refuse(f"--ranks is {options.ranks}; it must be at most --tokens, and at most {_MOST_EXPLAINED_RANKS}")
    per_node = min(options.ranks_per_node, options.ranks)
    found = explain(shape, value_dim, options.gpu, options.ranks, per_node)
    display.print_explanation(display.console(), shape, value_dim, options.gpu, found)
    return 0


def _shape(options: argparse.Namespace) -> Shape:
    kv_heads = options.kv_heads or options.heads
    if options.heads % kv_heads:
        _refuse(f"--kv-heads is {kv_heads}; it must divide --heads, {options.heads}")
    if options.tokens >= 2**31:
        _refuse(f"--tokens is {options.tokens}; a sequence must have fewer than 2^31")
    if (options.documents or 0) > options.tokens:
        _refuse(f"--documents is {options.documents}, more than the {options.tokens} tokens")
    if (options.window or 0) >= options.tokens:
        _refuse(f"--window is {options.window}, which hides none of {options.tokens} tokens; pass --causal instead")
    return Shape(
        tokens=options.tokens,
        batch=options.batch,
        heads=options.heads,
        kv_heads=kv_heads,
        head_dim=options.head_dim,
        dtype=options.dtype or _default_dtype(),
        causal=options.causal or options.window is not None,
        window=options.window,
        documents=options.documents,
        padding=options.padding,
        training=not options.inference,
    )


def _default_dtype() -> Dtype:
    return problem.half_dtype(torch.device("cuda")) if torch.cuda.is_available() else "float32"


def _refuse(problem: str) -> NoReturn:
    print(f"cp-kernels: error: {problem}", file=sys.stderr)
    raise SystemExit(2)


def _count(text: str) -> int:
    if not text.strip().replace("_", "").isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number; write 32768, say")
    return int(text)


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _gpu(text: str) -> Gpu:
    try:
        return gpu_named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shape_options(default_dtype: Dtype | None, described: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("--tokens", type=_count, required=True, metavar="N", help="of the whole sequence")
    add("--heads", type=_count, required=True, metavar="N")
    add("--kv-heads", type=_count, metavar="N", help="default: as many as --heads")
    add("--head-dim", type=_count, default=128, metavar="N", help="default: %(default)s")
    add("--batch", type=_count, default=1, metavar="N", help="default: %(default)s")
    add("--dtype", type=_dtype, choices=_DTYPES.values(), default=default_dtype, help=f"default: {described}")
    add("--causal", action="store_true")
    add("--window", type=_count, metavar="N", help="causal, and a query sees N earlier keys")
    add("--documents", type=_count, metavar="N", help="the sequence packs N documents of long-tailed lengths")
    add("--padding", action="store_true", help="the calls have a bool key_mask")
    add("--inference", action="store_true", help="the forward alone")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cp-kernels", description="Exact context-parallel attention.")
    commands = parser.add_subparsers(required=True, dest="command")
    add = commands.add_parser(
        "check",
        help="run every available kernel against the reference, and measure the links",
        description="Run every available kernel, forward and backward, against the unsharded reference, on one device "
        "and on meshes: of local ranks, or of torchrun's when started by it. Exits with 1 if any fails.",
    ).add_argument
    add("--json", action="store_true", help="print JSON instead of a table, and the progress on stderr")
    add("--block", metavar="NAME", help="only measure this block kernel's error, on one device")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="a module or a .py file that "
        "calls register_block")  # fmt: skip
    add = commands.add_parser(
        "tune",
        parents=[_shape_options(None, "bfloat16 on a GPU, float32 on a CPU")],
        help="time the kernels, the schedules and the meshes, and write a profile",
        description="Measure this machine on one shape of attention: on local ranks, or on torchrun's when started by "
        f"it. {active.VARIABLE}=FILE then makes `auto` use the result. Exits with 1 if a contender fails.",
    ).add_argument
    add("--ranks", type=_count, metavar="N", help="without torchrun; default: one for each GPU, or 1")
    add("--seconds", type=_count, default=120, metavar="N", help="the meshes are timed on a shorter sequence if they "
        "would take longer; default: %(default)s")  # fmt: skip
    add("--output", default="cp-kernels-profile.json", metavar="FILE", help="default: %(default)s")
    add = commands.add_parser(
        "explain",
        parents=[_shape_options("bfloat16", "bfloat16")],
        help="print the mesh, schedule, kernels and bytes that a call would get on some GPUs",
        description="Print what the defaults choose for one shape of attention, and why any faster kernel is passed "
        "over. It needs no GPU, and counts the libraries that are installed here.",
    ).add_argument
    add("--gpu", type=_gpu, required=True, metavar="NAME", help="such as A100, H100 or B200")
    add("--ranks", type=_count, default=1, metavar="N", help="default: %(default)s")
    add("--ranks-per-node", type=_count, default=8, metavar="N", help="default: %(default)s")
    add("--value-dim", type=_count, metavar="N", help="default: --head-dim")
    return parser


if __name__ == "__main__":
    sys.exit(main())
