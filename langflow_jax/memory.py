"""How much memory a device gives JAX, and how much of it a compiled program takes."""

import jax


def peak(program: jax.stages.Compiled) -> int:
    """The bytes of a program's arguments, results and working memory on one device."""
    use = program.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes
