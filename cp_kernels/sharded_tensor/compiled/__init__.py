"""`torch.compile` on sharded tensors.

    1. Dynamo traces the user's code as if it were unsharded: a sharded tensor looks like a plain one of its whole
       shape. So the guards, the graph breaks and the number of recompilations are the unsharded model's.
    2. `recorder.py` runs that graph through the rules, on fake rows, once for each layout. That gives a graph on this
       rank's plain rows.
    3. `variants.py` hands it to the user's backend. Layouts that differ only in their sizes share one compilation.

`runner.py` holds the result for each layout, and moves the tensors in and out.
"""

from cp_kernels.sharded_tensor.compiled import compat
from cp_kernels.sharded_tensor.compiled.runner import Runner


def compile_on_rows() -> None:
    """Make the graph that Dynamo is tracing run through a `Runner`."""
    compat.replace_backend(Runner)
