"""Arrays of stacked layers, which are cut into bands so that each stage holds only its own."""
