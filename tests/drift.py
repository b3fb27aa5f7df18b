"""For the tests of ranks that drift apart."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from tests.known import Known
from tests.ranks import run_ranks


def run_cases(world, *cases):
    """One after the other, on the same ranks."""
    run_ranks(world, _in_turn, cases)


def _in_turn(cases):
    for case in cases:
        torch.manual_seed(0)
        case()


def by_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_ranks_agree(*tensors):
    first, *others = by_rank([x.detach() for x in tensors])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@contextmanager
def recording_masks(model):
    """What each dropout kept, by its name."""
    masks = defaultdict(list)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and module.p:
                record = lambda module, args, x, name=name: masks[name].append(x != 0)  # noqa: E731
                hooks.enter_context(module.register_forward_hook(Known(record)))
        yield masks


def overlapping(layer, first, second):
    """The results of two calls, of which the second starts on another thread while the first is at `layer`."""
    started = []

    def start(*_):
        if not started:
            started.append(pool.submit(second))
            wait(started, timeout=1)  # the chance to get in the first one's way

    with ThreadPoolExecutor(1, "second") as pool, layer.register_forward_hook(start):
        return first(), started[0].result()


def train(model, steps):
    """The losses. Momentum and decay move a parameter whose gradient is zero, but not one that has none."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1), []
    for step in steps:
        loss = step()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
