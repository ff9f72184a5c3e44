"""The logic of gradient coding: which rank computes what, and each result's weight.

Pure. A job has n data partitions and n ranks, and tolerates s stragglers. A worker has one rank, or
more while other workers are lost. docs/guides/workers.md has the schemes.
"""
