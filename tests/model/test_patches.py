"""The registry of patches."""

import copy
import weakref

import pytest
from torch import nn

from cp_kernels import patches
from cp_kernels.patches import Patches


class Host:
    def double(self, x):
        return 2 * x

    @classmethod
    def name(cls):
        return cls.__name__


def _plus_one(stock, *args):
    return stock(*args) + 1


def test_undo_restores_what_nobody_has_replaced_since():
    host, before = Host(), dict(vars(Host))
    with Patches() as own:
        own.wrap(Host, "double", _plus_one)
        own.wrap(Host, "name", lambda stock: stock() + "!")
        own.wrap(host, "double", _plus_one)
        own.set(host, "taken", 1)
        assert (Host().double(2), host.double(2), host.name()) == (5, 6, "Host!")
        host.taken = 2
    assert dict(vars(Host)) == before and vars(host) == {"taken": 2}


def test_a_models_patches_are_copied_with_it_and_do_not_keep_it_alive():
    model = nn.Sequential(nn.Identity())
    own = Patches()
    own.set(model, "patches", own)
    own.add_hooks(model[0].register_forward_hook(lambda *_: "hooked"))
    duplicate = copy.deepcopy(model)
    duplicate.patches.undo()
    assert (model(1), duplicate(1), hasattr(duplicate, "patches")) == ("hooked", 1, False)
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_shared_patch_lasts_until_its_last_user_is_released():
    def installer(own):
        own.wrap(Host, "double", _plus_one)

    def failing(own):
        installer(own)
        raise KeyError

    users = [Host(), Host()]
    with pytest.raises(KeyError):
        patches.install(failing, users[0])
    for user in users:
        patches.install(installer, user)
    results = []
    for user in users:
        results.append(user.double(2))
        patches.release(user)
    assert (results, Host().double(2)) == ([5, 5], 4)
