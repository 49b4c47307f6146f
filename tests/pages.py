from html.parser import HTMLParser


class Page(HTMLParser):
    """What a browser would find in a page: its tags, their attributes, its comments and its text."""

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.comments, self.text = source, [], [], ""
        self.feed(source)
        self.tags = [tag for tag, _ in self.elements]
        self.attributes = {name for _, attributes in self.elements for name in attributes}

    def having(self, style):
        """The attributes of each element of this class."""
        return [attributes for _, attributes in self.elements if style in attributes.get("class", "").split()]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_comment(self, data):
        self.comments.append(data)

    def handle_data(self, data):
        self.text += data
