"""The order of a pipeline's operations and its messages. Pure: no clock, socket or tensor."""
