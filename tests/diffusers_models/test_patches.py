"""What is patched when a model becomes parallel, and what follows that model into a copy."""

import copy
import pickle
import weakref

import torch
from diffusers import ModelMixin, attention_backend

import cp_kernels
from cp_kernels.model.checkpoints import Checkpoint
from cp_kernels.model.state import parallelism_of
from tests.diffusers_models.compare import assert_trains_alike, config, enable, pair
from tests.diffusers_models.zoo import FLUX, build, inputs_for
from tests.ranks import make_mesh, run_ranks


def patched_methods():
    return {name for name, method in vars(ModelMixin).items() if _is_ours(getattr(method, "__code__", None))}


def _is_ours(code):
    return code is not None and code.co_filename.startswith(cp_kernels.__path__[0])


def _first_use():
    model = build(FLUX)
    with attention_backend("native"):  # which undoes 0.38's global switch
        model.set_attention_backend("cp_triton")
    assert patched_methods() == {"enable_parallelism"}
    model.enable_parallelism(config=config(ring=2))
    assert patched_methods() == {"enable_parallelism", "set_attention_backend", "reset_attention_backend"}
    methods = dict(vars(ModelMixin))
    cp_kernels.parallelize(build(FLUX))
    assert dict(vars(ModelMixin)) == methods


def test_the_class_is_patched_once_when_the_first_model_becomes_parallel():
    run_ranks(2, _first_use)


def _a_choice_on_an_outer_model():
    outer = ModelMixin()
    outer.inner = build(FLUX)
    outer.inner.enable_parallelism(config=config(ring=2))
    outer.set_attention_backend("cp_triton")
    assert parallelism_of(outer.inner)


def test_a_choice_on_an_outer_model_reaches_the_parallel_one():
    run_ranks(2, _a_choice_on_an_outer_model)


def _copies():
    model, twin = pair(FLUX, ring=2)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        duplicate.enable_gradient_checkpointing()
        assert not model.is_gradient_checkpointing
        assert_trains_alike(duplicate, twin, inputs_for(FLUX))
        assert isinstance(duplicate._gradient_checkpointing_func, Checkpoint)
    duplicate.set_attention_backend("native")
    assert not isinstance(duplicate._gradient_checkpointing_func, Checkpoint)
    reference = weakref.ref(model)
    del model
    assert reference() is None  # with no collection, so there is no cycle


def test_checkpointing_is_followed_on_each_copy_by_itself():
    run_ranks(2, _copies)


def _dump():
    return pickle.dumps(enable(build(FLUX), ring=2, mesh=make_mesh(ring=2)))


def _load(pickles):
    make_mesh(ring=2)  # groups are pickled by name
    assert patched_methods() == {"enable_parallelism"}
    model = pickle.loads(pickles[torch.distributed.get_rank()])
    assert parallelism_of(model)
    model.set_attention_backend("native")
    assert parallelism_of(model) is None


def test_a_model_unpickled_in_a_new_process_follows_its_backend():
    run_ranks(2, _load, run_ranks(2, _dump))
