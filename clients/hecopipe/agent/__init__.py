"""The process that `hecopipe start` and `hecopipe join` leave running on a device."""
