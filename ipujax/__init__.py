"""Pipeline training for JAX and Flax."""
