"""Real services that are killed, frozen and cut off."""
