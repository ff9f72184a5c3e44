"""What more devices cost."""
