"""How gradients are reduced: as they arrive for hooks and `autograd.grad`, and otherwise in overlapped buckets."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward

import cp_kernels
from cp_kernels.model import buckets
from cp_kernels.model.state import parallelism_of
from cp_kernels.parallel import transport
from tests.drift import assert_ranks_agree, run_cases
from tests.model.scripts import (
    assert_same_updates,
    loss_of,
    mixture,
    small_buckets,
    updates,
)
from tests.traffic import recording
from tests.transformers_models.zoo import assert_same_gradients, build, build_pair, tokens


def _autograd_grad():
    model, reference = build_pair()
    with cp_kernels.no_sync(model):  # which has nothing to defer there
        result, right = (torch.autograd.grad(loss_of(each, 0), list(each.parameters())) for each in (model, reference))
    assert_same_updates(result, right)
    assert all(parameter.grad is None for parameter in model.parameters())
    with cp_kernels.no_sync(model):
        loss_of(model, 1).backward()
    loss_of(reference, 1).backward()
    for each in (model, reference):
        loss_of(each, 0).backward(inputs=[each.model.norm.weight])
    assert_same_gradients(model, reference)

    model = cp_kernels.parallelize(mixture())
    with pytest.raises(ValueError, match=r"the gradient of .*experts.*call backward\(\)"):
        torch.autograd.grad(loss_of(model, 0, 1, 5), list(model.parameters()), allow_unused=True)
    assert_same_updates(updates(model), updates(mixture()))


def _step_in_a_hook(model):
    def step(parameter):
        parameter.data -= 0.05 * parameter.grad.clamp(-0.05, 0.05)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)


def _clip_in_a_hook(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


def _hooks_that_take_gradients():
    step_on_nodes = lambda model: _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.05})  # noqa: E731
    for hook in (_step_in_a_hook, _clip_in_a_hook, step_on_nodes):
        model, reference = build_pair()
        for each in (model, reference):
            hook(each)
        assert_same_updates(updates(model), updates(reference))


def test_gradients_that_are_taken_inside_the_backward():
    run_cases(2, _autograd_grad, _hooks_that_take_gradients)


def _reduced_elements(queue):
    return [entry.signature[1][0][1] for entry in queue if getattr(entry, "kind", "") == "all_reduce"]


def _what_is_sent():
    model = cp_kernels.parallelize(build(num_hidden_layers=4), ring=2)
    loss_of(model, 0).backward()
    elements = sum(parameter.numel() for parameter in model.parameters())
    copies, start = [], transport.start_all_reduce
    owned = {parameter.grad.untyped_storage().data_ptr() for parameter in model.parameters()}

    def count_copies(flat, grid):
        if flat.untyped_storage().data_ptr() not in owned:
            assert flat.nbytes <= buckets.BUCKET_BYTES
            copies.append(torch.multiprocessing.reductions.StorageWeakRef(flat.untyped_storage()))
        return start(flat, grid)

    loss = loss_of(model, 0)
    with small_buckets(), recording() as queue, mock.patch.object(transport, "start_all_reduce", count_copies):
        loss.backward()
    assert sum(_reduced_elements(queue)) == elements + 1  # and the loss's gradient
    last_attention = max(index for index, entry in enumerate(queue) if hasattr(entry, "sends"))
    assert sum(_reduced_elements(queue[:last_attention])) > elements / 2 and len(copies) > 2

    loss = loss_of(model, 0)
    with cp_kernels.no_sync(model), recording() as queue:
        loss.backward()
    assert _reduced_elements(queue) == [1]
    model.model(tokens())[0].sum().backward()  # which does not reach the head
    assert_ranks_agree(*(parameter.grad for parameter in model.parameters()))


def _two_buckets_of_copies():
    grid, live, most = parallelism_of(build_pair()[0]).grid, set(), []

    class Counted:
        def __init__(self, flat, grid, start=transport.start_all_reduce):
            self.transfer = start(flat, grid)
            live.add(self)
            most.append(len(live))

        def wait(self):
            self.transfer.wait()
            live.remove(self)

    gradients = [torch.full((20, 20), 1.0 + dist.get_rank()) for _ in range(40)] + [torch.ones(50, 200).T]
    with small_buckets(), mock.patch.object(transport, "start_all_reduce", Counted):
        in_flight = buckets.Buckets(grid, 0.5)
        in_flight.send(gradients)
        in_flight.wait()
    assert max(most) == 2 < len(most) and not live
    assert all((gradient == 1.5).all() for gradient in gradients[:-1]) and (gradients[-1] == 1).all()


def _a_copy_has_its_own_gradients():
    model, reference = build_pair()
    with cp_kernels.no_sync(model):
        duplicate = copy.deepcopy(model)
    assert_same_updates(updates(duplicate), updates(reference))


def test_buckets_overlap_the_backward_and_no_sync_sends_none():
    run_cases(2, _what_is_sent, _two_buckets_of_copies, _a_copy_has_its_own_gradients)
