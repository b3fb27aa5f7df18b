"""Whole training scripts, drawn from a seed: what one holds, and how it runs."""

import copy
import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

import cp_kernels
from tests.diffusers_models import compare, zoo
from tests.model.scripts import mixture, whole
from tests.model.subjects import blocks_of, hidden_in
from tests.transformers_models.zoo import build, packed_positions, tokens

LANGUAGE = ("llama", "gpt2", "gemma2", "experts")
DIFFUSION = (zoo.FLUX, zoo.WAN, zoo.QWEN)
PLAIN = ("own", "encoder")
MESHES = {2: [(1, 2, 1), (1, 1, 2)], 3: [(1, 3, 1), (1, 1, 3)], 4: [(1, 2, 2), (2, 2, 1), (2, 1, 2)]}
ADAPTERS = {
    "lora": partial(peft.LoraConfig, r=2, init_lora_weights=False),
    "dora": partial(peft.LoraConfig, r=2, init_lora_weights=False, use_dora=True),
    "loha": partial(peft.LoHaConfig, r=2, init_weights=False),  # which is unknown code
}
HOOKS = ("shift", "center", "keep", "parameter")
INTERLUDES = ("validate", "validate_alone", "swap_weights", "fail", "parallelize_again", "add_hook")


@dataclass(frozen=True)
class Script:
    seed: int
    model: str
    mesh: tuple  # the degrees of data, ring and Ulysses
    wrapper: str | None
    over_data: bool  # the wrapper spans the data dim alone, and not all ranks
    adapter: str | None
    hooks: tuple
    checkpointing: str | None
    order: tuple  # of the steps of the setup
    lengths: tuple  # for each optimizer step, those of its micro-batches
    no_sync: bool
    clips: bool
    interlude: str | None  # between the first two optimizer steps
    batches: str | None  # a language model's are "padded" or "packed"
    tiled_mlp: bool
    mistake: str | None  # the last rank of each replica has other "weights", or another "batch"

    @property
    def must_be_refused(self):
        """Every other script must give the unsharded weights."""
        keeps_copies = self.wrapper == "fsdp" and self.over_data
        return self.mistake == "batch" or (self.mistake == "weights" and keeps_copies)


def draw(seed, world):
    rng = random.Random(seed)
    model, mesh = rng.choice(rng.choice((LANGUAGE, DIFFUSION, PLAIN))), rng.choice(MESHES[world])
    wrapper = rng.choice(["ddp", "replicate", "fsdp", "fsdp"] + [None] * 3 * (mesh[0] == 1))
    over_data = wrapper is not None and rng.random() < 0.4
    # DDP cannot look for unused parameters through reentrant checkpoints, and those take no keywords with gradients.
    is_reentrant = model in ("llama", "gpt2", "gemma2", *PLAIN) and rng.random() < 0.4
    order = [*rng.sample(["adapter", "hooks", "checkpointing"], 3), "wrapper"]
    order.insert(rng.randrange(5), "parallelize")
    mistake = rng.choice([None] * 12 + ["batch", "weights"])
    if mistake == "weights" and wrapper == "fsdp" and not over_data:  # each shard has one owner, so none can differ
        mistake = None
    interlude = rng.choice((None, *INTERLUDES))
    if wrapper in ("fsdp", "replicate") and interlude in ("validate_alone", "swap_weights", "fail"):
        interlude = "validate"  # those wrappers need all ranks in every call, and cannot go on after an error
    tiled_mlp = model in LANGUAGE and model != "experts" and rng.random() < 0.25
    lengths = range(53, 60) if tiled_mlp else range(3, 14)  # a tile has at least as many tokens as channels
    return Script(
        seed,
        model,
        mesh,
        wrapper,
        over_data,
        rng.choice([None, None, "lora", *ADAPTERS]),
        tuple(rng.sample(HOOKS, rng.choice((0, 0, 1, 2)))),
        rng.choice((None, "reentrant" if is_reentrant else "plain")),
        tuple(order),
        tuple(tuple(rng.choice(lengths) for _ in range(rng.choice((1, 1, 2)))) for _ in range(rng.choice((2, 2, 3)))),
        rng.random() < 0.5,
        rng.random() < 0.3,
        interlude,
        rng.choice((None, "padded", "packed")) if model in LANGUAGE else None,
        tiled_mlp,
        mistake,
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class Plain(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.embed, self.blocks = nn.Linear(12, 12), nn.ModuleList([block(), block()])

    def forward(self, x):
        x = self.embed(x) + torch.arange(x.shape[1])[:, None].sin()
        for block in self.blocks:
            x = block(x)
        return x


@cache
def _template(name):
    if name in DIFFUSION:
        return compare.plain(zoo.build(name, num_layers=1))
    if name in LANGUAGE:
        return mixture() if name == "experts" else build(name)
    torch.manual_seed(0)
    return Plain(Block if name == "own" else partial(nn.TransformerEncoderLayer, 12, 3, 16, 0.0, "gelu", 1e-5, True))


@cache
def mesh_of(degrees):
    """All ranks ask for it together. With no degrees, it has all ranks in one dim."""
    if not degrees:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return init_device_mesh("cpu", degrees, mesh_dim_names=("data", "ring", "ulysses"))


def _center(module, args, output):
    centered = hidden_in(output) - hidden_in(output).mean(1, keepdim=True) / 2
    return (*output[:-1], centered) if isinstance(output, tuple) else centered


class Run:
    """A script on this rank, or with `is_stock` in one process, with no wrapper and without this package."""

    def __init__(self, script, is_stock):
        self.script, self.is_stock, self.kept = script, is_stock, []
        self.model = self.outer = copy.deepcopy(_template(script.model))
        self.blocks = list(self.model.transformer.h if script.model == "gpt2" else blocks_of(self.model))
        self.is_odd = not is_stock and (dist.get_rank() + 1) % (script.mesh[1] * script.mesh[2]) == 0
        self.groups = range(script.mesh[0]) if is_stock else [mesh_of(script.mesh).get_local_rank("data")]
        for step in script.order:
            if not (is_stock and step in ("parallelize", "wrapper")):
                getattr(self, f"_add_{step}")()

    def _add_parallelize(self):
        cp_kernels.parallelize(self.outer, mesh=mesh_of(self.script.mesh), tiled_mlp=self.script.tiled_mlp)

    def _add_adapter(self):
        torch.manual_seed(1)
        if self.script.adapter:
            names = {"q_proj", "v_proj", "c_attn", "to_q", "to_v", "qkv", "linear1", "embed"}
            kind = "lora" if self.script.model == "gpt2" else self.script.adapter  # its layers are no nn.Linear
            self.outer = peft.get_peft_model(self.outer, ADAPTERS[kind](target_modules=names))
            if self.script.checkpointing == "reentrant" and self.script.model in LANGUAGE:
                self.model.enable_input_require_grads()
        if self.script.mistake == "weights" and self.is_odd:
            for parameter in self.outer.parameters():
                parameter.data += 0.1

    def _add_hooks(self):
        def shift(module, args, kwargs):
            if args:
                return (args[0] + args[0].roll(1, 1) / 2, *args[1:]), kwargs
            return args, kwargs | {"hidden_states": kwargs["hidden_states"] + kwargs["hidden_states"].roll(1, 1) / 2}

        if "shift" in self.script.hooks:
            self.blocks[-1].register_forward_pre_hook(shift, with_kwargs=True)
        if "center" in self.script.hooks:
            self.blocks[0].register_forward_hook(_center)
        if "keep" in self.script.hooks:
            self.blocks[0].register_forward_hook(lambda module, args, output: self.kept.append(hidden_in(output)))

    def _add_checkpointing(self):
        if self.script.checkpointing is None:
            return
        is_reentrant = self.script.checkpointing == "reentrant"
        if self.script.model in LANGUAGE:
            self.model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        elif self.script.model in DIFFUSION:
            self.model.enable_gradient_checkpointing()
        else:
            kind = CheckpointImpl.REENTRANT if is_reentrant else CheckpointImpl.NO_REENTRANT
            self.model.blocks = nn.ModuleList(checkpoint_wrapper(block, kind) for block in self.blocks)

    def _add_wrapper(self):
        script = self.script
        mesh = mesh_of(script.mesh)["data"] if script.over_data else mesh_of(())
        options = {"find_unused_parameters": script.model in ("experts", zoo.QWEN), "bucket_cap_mb": 0.01}
        if script.wrapper == "ddp":
            self.outer = DistributedDataParallel(self.outer, process_group=mesh.get_group(), **options)
        elif script.wrapper == "replicate":
            replicate(self.outer, device_mesh=mesh, **options)
        elif script.wrapper == "fsdp":
            for module in (*self.blocks, self.outer):
                fully_shard(module, mesh=mesh)

    def loss(self, length, seed):
        name, seed = self.script.model, seed + 1000 * (self.is_odd and self.script.mistake == "batch")
        self.kept.clear()
        if name in LANGUAGE:
            inputs = {"input_ids": (ids := tokens(2, length, seed)), "labels": ids, "use_cache": False}
            if self.script.batches == "padded":
                valid = torch.arange(length) < torch.tensor(
                    [[length], [max(length - 4, 2)]]
                )  # each padding token sees a key
                inputs |= {"attention_mask": valid.long(), "labels": ids.where(valid, -100)}
            elif self.script.batches == "packed":
                inputs["position_ids"] = packed_positions([1, length - 1], [length - 2, 2])
            loss = self.outer(**inputs).loss
        elif name in DIFFUSION:
            loss = (self.outer(**zoo.inputs_for(name, (1, 1, length), text=4, seed=seed))[0] - 1).square().mean()
        else:
            x = torch.randn(2, length, 12, generator=torch.Generator().manual_seed(seed))
            loss = (self.outer(x) - x.flip(1)).square().mean()
        return loss + sum(x[:, 1:].square().mean() / 100 for x in self.kept)

    @torch.no_grad()
    def _validate(self):
        self.outer.eval()
        self.loss(5, 0)
        self.outer.train()

    def _validate_alone(self):
        if not self.is_stock and dist.get_rank() == 0:
            outer = self.outer
            self.outer = outer.module if self.script.wrapper == "ddp" else outer
            with cp_kernels.unsharded(self.outer):
                self._validate()
            self.outer = outer

    def _swap_weights(self):
        """One rank writes other weights, as an EMA's `copy_to` does, and does not restore them."""
        if self.is_odd:
            for parameter in self.outer.parameters():
                parameter.data.mul_(0.9)

    def _fail(self):
        """One rank runs out of memory in a forward, and the loop leaves that batch out."""

        def fail(*_):
            if self.is_odd:
                raise torch.OutOfMemoryError

        if not self.is_stock:
            with self.blocks[-1].register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
                self.loss(6, 0)

    def _parallelize_again(self):
        if not self.is_stock:
            cp_kernels.unparallelize(self.outer)
            self._add_parallelize()

    def _add_hook(self):
        self.blocks[-1].register_forward_hook(_center)

    def _accumulating(self, is_last):
        if self.is_stock or not self.script.no_sync:
            return nullcontext()
        if self.script.wrapper in ("fsdp", "replicate"):
            self.outer.set_requires_gradient_sync(is_last)
        return nullcontext() if is_last else cp_kernels.no_sync(self.outer)

    def train(self):
        """Return the trainable weights afterwards. Adam would hide a wrong scale, and decay shows a needless zero."""
        script, trainable = self.script, [x for x in self.outer.parameters() if x.requires_grad]
        if "parameter" in script.hooks and script.wrapper != "fsdp":  # whose shards' hooks never run
            trainable[0].register_hook(lambda gradient: gradient * 2)
        optimizer = torch.optim.SGD(trainable, lr=0.02, momentum=0.9, weight_decay=0.01)
        for step, lengths in enumerate(script.lengths):
            for part, length in enumerate(lengths):
                with self._accumulating(part == len(lengths) - 1):
                    for group in self.groups:
                        (self.loss(length, 100 * step + 10 * part + group) / len(self.groups)).backward()
            if script.clips:
                nn.utils.clip_grad_norm_(trainable, 0.5)
            optimizer.step()
            optimizer.zero_grad()
            if script.interlude and not step:
                getattr(self, f"_{script.interlude}")()
        return self.weights()

    def weights(self):
        return [whole(x).detach().clone() for x in self.outer.parameters() if x.requires_grad]
