"""Takes a model apart into named arrays, calls it, and puts it together again."""
