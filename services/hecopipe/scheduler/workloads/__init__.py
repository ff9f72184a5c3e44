"""A job's model and data, checked and ready to train."""
