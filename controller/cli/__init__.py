"""The command line: flags, config loading and what the user sees."""
