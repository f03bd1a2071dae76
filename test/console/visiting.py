"""The console in the test's own process, and its pages as a reader sees them."""

import json
from html.parser import HTMLParser
from urllib.parse import urljoin

from mqstore_console.app import create_app
from mqstore_console.database import Database

TOKEN = "the-token"

# Markup, a template, SQL, a parameter and a path, in the 63 bytes of a name.
AWKWARD = "<img src=x onerror=alert(1)>{{7*7}}'\";%s/../~2F?#&\\ 订\n."


class Page(HTMLParser):
    def __init__(self, visitor, url, response):
        super().__init__()
        self.visitor, self.url, self.response, self.status = visitor, url, response, response.status_code
        self.tags, self.links, self.rows, self.raw_text = [], [], [], ""
        self.sample = self.action = None
        self.open_link = self.open_row = None
        if response.mimetype.startswith("text/"):
            self.feed(response.text)
        self.text = " ".join(self.raw_text.split())
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows if row]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        self.raw_text += " " * (tag in ("td", "th", "li", "dt", "dd"))
        if tag == "a":
            self.open_link = ["", urljoin(self.url, attributes["href"])]
            self.links.append(self.open_link)
        elif tag == "tr":
            self.open_row = []
            self.rows.append(self.open_row)
        elif tag == "td":
            self.open_row.append("")
        elif attributes.get("method") == "post":
            self.action = attributes["action"]
        elif "data-sample" in attributes:
            self.sample = json.loads(attributes["data-sample"])

    def handle_endtag(self, tag):
        if tag == "a":
            self.open_link = None
        elif tag == "tr":
            self.open_row = None

    def handle_data(self, data):
        self.raw_text += data
        if self.open_link:
            self.open_link[0] += data
        if self.open_row:
            self.open_row[-1] += data

    def link(self, label):
        return next((url for text, url in self.links if text.strip() == label), None)

    def click(self, label, status=200):
        assert self.link(label), f"no link {label!r} in: {self.text}"
        return self.visitor.open(self.link(label), status)

    def confirm(self, status=200):
        return self.visitor.open(self.action, status, method="POST")

    def column(self, number):
        return [row[number] for row in self.rows]


class Visitor:
    def __init__(self, conninfo, timeout=30):
        self.client = create_app(Database(conninfo, timeout), TOKEN).test_client()

    def open(self, url, status=200, **options):
        page = Page(self, url, self.client.open(url, follow_redirects=True, **options))
        assert status in (page.status, None), f"{url}: {page.status} {page.text}"
        return page

    def get(self, path="", status=200, **arguments):
        return self.open(f"/{TOKEN}/{path}", status, query_string=arguments or None)

    def crawl(self, status=200):
        """Every page that links lead to."""
        pages, waiting = {}, [f"/{TOKEN}/"]
        while waiting:
            url = waiting.pop()
            if url not in pages:
                pages[url] = self.open(url, status)
                waiting += [link for _, link in pages[url].links]
        return list(pages.values())
