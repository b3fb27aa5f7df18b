"""A tensor that reports its whole shape and holds this rank's rows, so that a model's own code runs on shards.

Lengths, slices, masks and rotary tables stay right. A whole operand that meets a shard is cut to match, SDPA becomes
`attention`, and an op with no rule gathers and runs whole, so a missing rule costs time and not exactness.
"""

from cp_kernels.sharded_tensor import dispatch, rules
from cp_kernels.sharded_tensor.domain import Domain
from cp_kernels.sharded_tensor.tensor import ShardedTensor, Wrapper, split, unwrap, whole

__all__ = ["Domain", "ShardedTensor", "Wrapper", "dispatch", "rules", "split", "unwrap", "whole"]
