"""Plain accelerate loops, written as accelerate's and diffusers' examples are."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.trainers.runs import accelerate, dataset, updates, weights
from tests.transformers_models.zoo import build, tokens

zoo = pytest.importorskip("tests.diffusers_models.zoo")


def causal_lm_loop(line, folder, stream=False, deepspeed=None, use_cpu=True):
    plugin = deepspeed and accelerate.DeepSpeedPlugin(deepspeed | {"gradient_clipping": 2.0})
    accelerator = accelerate.Accelerator(cpu=use_cpu, deepspeed_plugin=plugin)
    model = build()
    line(model, accelerator=accelerator)
    before = weights(model)
    rows = dataset(lambda text: {"input_ids": tokens(1, 19, seed=len(text()))[0].tolist()}, 11, stream).with_format(
        "torch"
    )
    loader = DataLoader(rows, batch_size=2, shuffle=not stream)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=6)
    wrapped, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    logs = []
    for batch in accelerator.skip_first_batches(loader, 1) if stream else loader:
        ids = batch["input_ids"]
        labels = ids.masked_fill(ids % 3 == 0, -100)
        count = accelerator.gather((labels[:, 1:] != -100).sum()).sum()
        loss = wrapped(input_ids=ids, labels=labels, num_items_in_batch=count).loss
        accelerator.backward(loss * accelerator.num_processes)
        norm = accelerator.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        logs.append(
            {
                "loss": accelerator.reduce(loss.detach(), "sum"),
                "norm": norm,
                "rate": scheduler.get_last_lr(),
                "tensors": accelerator.gather_for_metrics(ids),
                "objects": accelerator.gather_for_metrics(ids.tolist()),
            }
        )
    return {
        "updates": updates(model, before),
        "logs": logs,
        "place": (accelerator.process_index, accelerator.num_processes),
    }


def diffusion_loop(line, folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = zoo.build(zoo.WAN).train()
    line(model, accelerator=accelerator)
    torch.manual_seed(accelerator.process_index)
    before = weights(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(range(8)))
    losses = []
    for seed in loader:
        inputs = zoo.inputs_for(zoo.WAN, seed=int(seed))
        noise = torch.randn_like(inputs["hidden_states"])
        with accelerator.accumulate(wrapped):
            loss = (wrapped(**inputs | {"hidden_states": inputs["hidden_states"] + noise})[0] - noise).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach().repeat(1)))
    return {"updates": updates(model, before), "losses": losses}
