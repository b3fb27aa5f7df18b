"""Watching which options the calls of `attention` get."""

from contextlib import contextmanager
from unittest import mock

from cp_kernels.runtime import call
from tests.choices import preparing_anew

OPTIONS = {"block": "native", "ops": "torch", "schedule": "staged"}


@contextmanager
def every_attention_gets(options):
    with preparing_anew(), mock.patch.object(call, "prepare", wraps=call.prepare) as prepare:
        yield
    seen = {tuple(getattr(each.args[0].options, name) for name in options) for each in prepare.call_args_list}
    assert seen == {tuple(options.values())}
