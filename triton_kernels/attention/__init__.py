"""Attention over a table of tiles (`cp_kernels.plan.tiles`), with the ring's running state kept between launches.

`forward`, `query_gradient` and `key_gradients` are the kernels; the other modules are what they share.
`cp_kernels.blocks.triton.passes` launches them. In all three, M counts queries and N counts keys.
"""
