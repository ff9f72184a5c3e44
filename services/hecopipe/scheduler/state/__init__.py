"""What the scheduler records and stores about a job."""
