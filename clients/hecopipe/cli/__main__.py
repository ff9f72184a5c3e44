import sys

# As under the `hecopipe` script: a user's own secrets.py must not stand in for Python's.
if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

from hecopipe.cli.main import main

main()
