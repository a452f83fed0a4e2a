"""An HTML parser for assertions on ``report.html``."""

from html.parser import HTMLParser


class ParsedReport(HTMLParser):
    """The start ``tags``, the ``links`` (href and src values) and the ``text`` of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ''
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ('href', 'src')]

    def handle_data(self, data):
        self.text += data

    @property
    def normalized_text(self):
        return ' '.join(self.text.split())
