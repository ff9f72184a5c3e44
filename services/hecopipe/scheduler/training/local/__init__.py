"""Workers that take local steps, whose changes the scheduler averages."""
