"""Locale-independent parsing of the coordinates in a CSV file: decimal marks and thousands separators."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# 1.050 is either 1.05 or 1050. No image is wide enough for 100.050 to be the latter.
_POINT_GROUPED_NUMBER = re.compile(r'-?[1-9]\d?\.\d{3}')
# 1,234 alone does not prove a decimal comma; 1,5 or 0,234 does.
_DECIMAL_COMMA = re.compile(r',(?!\d{3}$)|^-?0,')
_UNGROUPED_THOUSANDS = re.compile(r'-?\d{4,}')
_MIN_FIXED_POINT_VALUE = 10
# Spaces and apostrophes are always thousands separators.
_SPACE_SEPARATOR = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_GROUPED_NUMBER_BY_SEPARATOR = {
    separator: re.compile(rf'-?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([^{separator}]\d+)?') for separator in '.,'
}


class NumberFormat(NamedTuple):
    has_decimal_comma: bool = False
    is_point_ambiguous: bool = False  # whether a point is ambiguous, as in 1.050
    thousands_separator: str = ''  # set only if a number such as 1,300.5 proves it

    def parse_number(self, text: str) -> float:
        """Parse ``text``. Raise ``ValueError`` if it is empty, ambiguous or not a number."""
        if not text:
            raise ValueError('a coordinate is missing')
        if self.thousands_separator and _GROUPED_NUMBER_BY_SEPARATOR[self.thousands_separator].fullmatch(text):
            text = text.replace(self.thousands_separator, '')
        if '.' in text and (self.has_decimal_comma or self.is_point_ambiguous):
            raise ValueError(_describe_ambiguity(text, '.'))
        if ',' in text and not self.has_decimal_comma:
            raise ValueError(_describe_ambiguity(text, ','))
        try:
            return float(text if text.isdecimal() else _SPACE_SEPARATOR.sub('', text).replace(',', '.'))
        except ValueError:
            raise ValueError(f'{text!r} is not a number') from None


def _describe_ambiguity(text: str, separator: str) -> str:
    interpretations = ''
    if re.fullmatch(r'-?\d+[.,]\d{3}', text):
        interpretations = (
            f' ({text.replace(separator, "")}) or a decimal mark ({float(text.replace(separator, ".")):g})'
        )
    return f'{text!r} may have a thousands separator{interpretations}. Write numbers like 1234.5'


def infer_number_format(cells: Sequence[str]) -> NumberFormat:
    """Infer the number format from all coordinate ``cells`` of a file."""
    comma_cells = [cell for cell in cells if ',' in cell]
    if grouped_cell := next((cell for cell in comma_cells if '.' in cell), None):
        has_decimal_comma = grouped_cell.rindex(',') > grouped_cell.rindex('.')
        return NumberFormat(has_decimal_comma, thousands_separator='.' if has_decimal_comma else ',')
    if any(map(_DECIMAL_COMMA.search, comma_cells)):
        return NumberFormat(has_decimal_comma=True)
    point_cells = [cell for cell in cells if '.' in cell]
    if not point_cells or not all(map(_POINT_GROUPED_NUMBER.fullmatch, point_cells)):
        return NumberFormat()
    if any(map(_UNGROUPED_THOUSANDS.fullmatch, cells)):
        return NumberFormat()
    # A program that writes three decimals writes them for every number.
    has_integers = any(cell.lstrip('-').isdecimal() for cell in cells)
    is_fixed_point = not has_integers and max(map(float, point_cells)) >= _MIN_FIXED_POINT_VALUE
    return NumberFormat(is_point_ambiguous=not is_fixed_point)
