"""What the package asks about CUDA graphs, and how it refuses what one would replay wrongly."""

import torch

WARM_UP = "make the same call once before the capture, on every rank"


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str, remedy: str) -> None:
    """Raise during a capture. All ranks capture alike, so all raise."""
    if is_capturing():
        raise ValueError(f"a CUDA graph cannot capture {what}; {remedy}")
