"""Traces a loss once, cuts it into stages and rewrites operations. The only code that touches jaxprs."""
