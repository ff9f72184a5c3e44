"""The scheduler service: it knows the nodes, owns the jobs, and plans and drives each."""
