"""The error for a host whose private API has moved."""

from importlib.metadata import version


def require_attributes(host: str, owner: object, *names: str) -> None:
    """`host` is the package's name, and that of the extra that pins it."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise RuntimeError(
            f"{host} {version(host)} has no {getattr(owner, '__name__', type(owner).__name__)}.{missing[0]}, which "
            f"cp_kernels relies on; install a supported release with: pip install 'cp-kernels[{host}]'"
        )
