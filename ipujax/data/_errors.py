"""The error for bad data."""


class DataError(ValueError):
    """Data is missing, damaged or ambiguous.

    The message gives the cause and the way out, so a program can print it without a traceback.

    Example:
        >>> try:
        ...     ipujax.data.imdb_reviews("missing.csv")
        ... except ipujax.data.DataError as error:
        ...     print("missing.csv" in str(error))
        True
    """
