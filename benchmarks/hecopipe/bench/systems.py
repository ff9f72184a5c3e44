"""The systems that the benchmark compares."""

from __future__ import annotations

OURS, INT8, NO_HARQ, FIXED = "hecopipe", "int8-bbr", "no-harq", "fixed-rate"

ABLATIONS = (NO_HARQ, FIXED)
# The product, with these options.
OF_PRODUCT = {
    OURS: (),
    INT8: ("--codec=int8", "--carrier=grpc"),
    NO_HARQ: ("--carrier=grpc",),
    FIXED: (),  # at the rate that the benchmark finds
}
# The module that a rank runs, and the hosts' TCP.
BASELINES = {
    "ftpipehd-bbr": ("ftpipehd", "bbr"),
    "ftpipehd-cubic": ("ftpipehd", "cubic"),
    "peer-bbr": ("peer", "bbr"),
    "peer-cubic": ("peer", "cubic"),
}
LABELS = {
    OURS: "HeCoPipe",
    "peer-cubic": "torch pipelining, cubic",
    "peer-bbr": "torch pipelining, BBR",
    "ftpipehd-cubic": "FTPipeHD-style, cubic",
    "ftpipehd-bbr": "FTPipeHD-style, BBR",
    INT8: "static int8, BBR",
    NO_HARQ: "HeCoPipe without HARQ (BBR)",
    FIXED: "HeCoPipe at the best fixed rate",
}
