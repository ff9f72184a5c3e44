"""Measuring the cluster, and asking the planner for a layout and a plan."""
