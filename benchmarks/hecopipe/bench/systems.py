"""The systems that the benchmark compares."""

from __future__ import annotations

OURS, INT8, NO_HARQ, FIXED = "hecopipe", "int8-bbr", "no-harq", "fixed-rate"

SYNCHRONOUS = "synchronous"

ABLATIONS = (NO_HARQ, FIXED, SYNCHRONOUS)
# These systems are HeCoPipe itself, with these options of `hecopipe train`.
OF_PRODUCT = {
    OURS: (),
    INT8: ("--codec=int8", "--carrier=grpc"),
    NO_HARQ: ("--carrier=grpc",),
    SYNCHRONOUS: ("--staleness=0",),
    FIXED: (),  # at the rate that the benchmark finds
}
# For each baseline, the module that its ranks run and its hosts' TCP congestion control.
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
    INT8: "Static int8, BBR",
    SYNCHRONOUS: "With `--staleness 0`",
    NO_HARQ: "Without HARQ, on BBR",
    FIXED: "Without adaptation, at the best fixed precision",
}
