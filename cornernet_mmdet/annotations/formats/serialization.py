"""Number and XML formatting that the writers of all formats share."""

from collections.abc import Iterator
from xml.etree import ElementTree

#: What a writer yields: the relative path and the text of each annotation file.
SerializedFiles = Iterator[tuple[str, str]]


def format_coordinate(value: float) -> str:
    """Format ``value`` with at most two decimals and no trailing zeros."""
    return f'{value:.2f}'.rstrip('0').rstrip('.')


def add_text_elements(parent: ElementTree.Element, **text_by_tag: object) -> None:
    """Append a child ``<tag>text</tag>`` to ``parent`` for each keyword argument."""
    for tag, text in text_by_tag.items():
        ElementTree.SubElement(parent, tag).text = str(text)


def serialize_xml(root: ElementTree.Element) -> str:
    """Return ``root`` as indented XML without a declaration."""
    ElementTree.indent(root)
    return ElementTree.tostring(root, 'unicode') + '\n'
