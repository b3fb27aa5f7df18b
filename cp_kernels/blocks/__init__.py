"""Block kernels, one to a file, under the contract in `contract.py`."""
