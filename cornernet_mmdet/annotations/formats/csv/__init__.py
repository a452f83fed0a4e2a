"""CSV and TSV files with a header and one row for each box. This format is read-only."""

from .reader import EXAMPLE_HEADER, find_layout

__all__ = ['EXAMPLE_HEADER', 'find_layout']
