"""A test's own code on a rank's plain rows, where a user's would get sharded tensors."""

from cp_kernels.model.hosts import HOSTS, Host


class Known:
    """A hook that passes for one of the package's, so that it can look at what a rank holds."""

    __module__ = "cp_kernels"

    def __init__(self, hook):
        self.hook = hook

    def __call__(self, *args, **kwargs):
        return self.hook(*args, **kwargs)


class KnownModule:
    """A base for a module that passes for one of its host's."""


class _Tests(Host):
    def knows(self, module):
        return isinstance(module, KnownModule) or None


HOSTS.append(_Tests())
