import pytest

pytest.importorskip("diffusers")
pytest.register_assert_rewrite("tests.diffusers_models.compare")
