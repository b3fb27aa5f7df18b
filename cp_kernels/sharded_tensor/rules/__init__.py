"""The ops that run on shards, by kind. Importing a file registers its rules.

A rule may branch only on what all ranks share: whole shapes, dtypes and ownerships, and never on its own rows.
"""

from cp_kernels.sharded_tensor.rules import (
    along_dims,
    attention,
    indexing,
    joins,
    layers,
    metadata,
    norms,
    pointwise,
    products,
    shapes,
    spatial,
)

__all__ = [
    "along_dims",
    "attention",
    "indexing",
    "joins",
    "layers",
    "metadata",
    "norms",
    "pointwise",
    "products",
    "shapes",
    "spatial",
]
