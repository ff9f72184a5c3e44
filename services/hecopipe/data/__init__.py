"""Reading a user's files into rows of tokens or labelled images."""
