"""Hybrid ARQ with incremental redundancy. Pure: bytes and times in, bytes and deadlines out.

A message is cut into blocks of up to 32 symbols. Any `k` different symbols of a block, source or
repair, give back its `k` source symbols. One `Sender` and one `Receiver` make a one-way link:

    sender     DATA: source symbols, then repair symbols sized to the measured loss
    receiver   FEEDBACK: the highest packet seen, and what each unfinished block lacks (the NACK)
    sender     DATA: new repair symbols, for what is lacking and no longer in flight

Feedback is the receiver's whole state, so losing it costs only time; a PROBE asks for more. All
timers are the sender's. docs/design/link.md has the packet formats and the limits.
"""
