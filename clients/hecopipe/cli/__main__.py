import sys

# Drop the working folder from the path, so that a user's secrets.py cannot shadow Python's.
if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

from hecopipe.cli.main import main

main()
