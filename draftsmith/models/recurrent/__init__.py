"""The recurrent and convolutional layers of hybrid models, over packed sequences and draft trees.

A stock mixer runs once on the packed row, without a cache, as attention layers do. Only its causal convolution and its
scan look across tokens. Those two calls are diverted here, where the sequences, the tree and the states are known.
"""
