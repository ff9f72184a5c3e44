"""Options for the jobs of a virtual cluster."""

LOSSLESS = {"codec": "fp32", "lr": 1e-3, "batch_size": 4, "microbatches": 1, "seq_len": 16}
OFTEN = {"checkpoint_seconds": 0.01, "replica_seconds": 0.01}
NO_BACKUPS = {"checkpoint_seconds": 0.01, "replica_seconds": 0}
PIPELINE, WORKERS = {"split": (1, 1, 1)}, {"workers": 2, "scheme": "dgd"}
