"""Running the CUDA kernels' threads in both orders, as the other tests here do, must be able to show a race."""

import torch

from tests.ops.builds import CudaOnHost, needs_compiler


@needs_compiler
def test_an_lse_updated_in_place_depends_on_the_order():
    results = []
    for backwards in (False, True):
        out, lse = torch.zeros(1, 1, 1, 16), torch.zeros(1, 1, 1)
        CudaOnHost(backwards).merge((out, torch.ones_like(out)), (lse, torch.zeros_like(lse)), out, lse)
        results.append(out)
    assert not torch.equal(*results)
