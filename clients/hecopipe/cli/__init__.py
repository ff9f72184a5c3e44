"""The `hecopipe` command line. Heavy imports are inside functions, so that --help is quick."""
