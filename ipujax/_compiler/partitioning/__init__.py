"""Gives each operation a stage, and cuts the program there."""
