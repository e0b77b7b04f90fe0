"""The executor in which each device compiles and runs only its own stages, and waits only for its inputs."""
