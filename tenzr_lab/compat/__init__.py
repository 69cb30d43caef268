"""Every private or version-dependent use of JAX, each with its reason.

Written against jax 0.10.2 and 0.12.1.
"""
