"""The training loop, and the strategies that run its steps on replicas."""
