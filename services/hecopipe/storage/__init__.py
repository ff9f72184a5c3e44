"""Files on disk: content-addressed stores, model folders and versioned JSON."""
