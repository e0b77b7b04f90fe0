"""Differentiates each stage, and slices it into the phases that an executor runs."""
