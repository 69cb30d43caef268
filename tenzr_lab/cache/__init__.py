"""Keys to executables."""
