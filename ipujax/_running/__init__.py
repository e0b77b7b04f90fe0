"""Takes batches through the right executor: updates, gradients, evaluation and prediction."""
