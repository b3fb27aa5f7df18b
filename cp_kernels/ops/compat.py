"""The private API of torch and of Triton that the kernels' launches use."""

import torch

from cp_kernels.private_api import PrivateApi

# Only GPU builds have it.
STREAMS = PrivateApi("torch", "launching its GPU kernels", ("torch._C:_cuda_getCurrentRawStream",))
TRITON = PrivateApi(
    "triton",
    "its Triton kernels",
    ("triton:knobs.runtime.interpret", "triton:runtime.driver", "triton.tools.tensor_descriptor:TensorDescriptor"),
    instead='leave block= and ops= at "auto"',
)


def current_stream(device: torch.device) -> int:
    """The `cudaStream_t`, as Triton and Inductor ask for it: `torch.cuda.current_stream` takes microseconds."""
    try:
        return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)
    except AttributeError:
        STREAMS.require()
        raise
