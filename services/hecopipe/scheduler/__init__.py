"""The scheduler service, which tracks the nodes, queues the jobs, and plans and runs each job."""
