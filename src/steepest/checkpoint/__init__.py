"""Reads checkpoints, ours and torch's.

The layout is torch's, `state` and `param_groups` and nothing else, because `torch.distributed.checkpoint`
drops any other key. So the format's version, the algorithm and the options are keys of each group.
"""
