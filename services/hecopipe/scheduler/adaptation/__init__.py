"""Choosing the bits per value of each flow, without I/O. docs/design/adaptation.md explains it."""
