"""The commands. Each parses, calls one function and shows the result."""
