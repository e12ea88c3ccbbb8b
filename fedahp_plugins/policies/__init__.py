"""The built-in plugins, one mechanism to a file."""
