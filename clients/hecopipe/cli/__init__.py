"""The `hecopipe` command. Modules here import little at the top, so that --help is quick."""
