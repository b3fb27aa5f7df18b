"""The last import of the server that forks the ranks. What is done here, no rank has to do."""

import gc

# What torch.compile imports on its first use. Compiling something here would initialise CUDA, which no fork survives.
import networkx  # noqa: F401
import torch._dynamo.backends.debugging
import torch._inductor.compile_fx
import torch.distributed.tensor  # noqa: F401

# A rank's first full collection would walk, and so copy, every object that the imports made.
gc.freeze()
