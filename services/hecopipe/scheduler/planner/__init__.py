"""Who computes what. Pure: measurements in, a plan out. docs/planner.md has the model."""
