import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The check of GPU lines runs most of this folder's tests itself. Beside it, they need not run a second time."""
    if checks := [item for item in items if item.name == "test_every_gpu_line_runs_or_is_listed"]:
        traced = set(checks[0].module.files_to_trace())
        repeated = [item for item in items if item.path in traced and not item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=repeated)
        items[:] = [item for item in items if item not in repeated]
