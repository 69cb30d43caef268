"""Reading a report's HTML and SVG."""

import base64
import html.parser
import xml.etree.ElementTree as ET

HOSTILE = '<script>alert("x")</script>&amp;\\N\\"{a|b}'


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]

    def picture(self):
        return base64.b64decode(self.all("img")[0]["src"].partition(",")[2]).decode()


def labels(svg):
    return [element.text for element in ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]
