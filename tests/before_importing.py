"""The first import of the server that forks the ranks. `before_forking` starts the collector again."""

import gc

gc.disable()
