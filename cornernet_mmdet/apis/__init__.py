"""One module for each command. Each imports torch only when it needs it."""
