"""The command line: argument parsing, and the printing of results."""
