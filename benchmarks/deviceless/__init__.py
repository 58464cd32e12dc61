"""Compiling for accelerators that are not here, and reading what the compiler made."""
