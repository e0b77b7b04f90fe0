"""Turns functions into flat lists of equations, and has the tools that work on those."""
