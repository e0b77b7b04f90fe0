"""The files that hold a training state or a model: checkpoints on Orbax, and safetensors."""
