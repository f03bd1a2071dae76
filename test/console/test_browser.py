"""The console in Chromium."""

import sys

import pytest
from browsing import CONSOLE, chromium, running, set_size
from harness import CHECKOUT, wait_until
from visiting import AWKWARD, TOKEN

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def shared_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    shared_browser.get("about:blank")
    shared_browser.get_log("browser")
    set_size(shared_browser, 1280)
    return shared_browser


def texts(browser, selector):
    """In one step, since a live page replaces its parts."""
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def click(browser, label):
    address = browser.current_url
    browser.execute_script("[...document.querySelectorAll('a, button')].find(e => e.textContent.trim() == arguments[0])"
                           ".click()", label)
    wait_until(lambda: browser.current_url != address and texts(browser, "footer"), f"the page behind {label}")


def points(browser, chart):
    return browser.execute_script("return [...document.querySelectorAll(`[data-chart=${arguments[0]}] polyline`)]"
                                  ".map(line => line.points.length)", chart)


def test_the_sample_traffic_moves_the_charts(browser):
    with running([sys.executable, CHECKOUT / "contrib/console/sample.py"]) as link:
        browser.get(link)
        wait_until(lambda: points(browser, "pulled") >= [2] and "0/s" not in texts(browser, "output"), "the rates")
        click(browser, "orders")
        wait_until(lambda: points(browser, "age") >= [2], "the ages")
        assert texts(browser, "[data-chart=lag] .legend li") == ["billing", "revenue", "shipping"]
        assert browser.get_log("browser") == []
    wait_until(lambda: "The console has stopped" in texts(browser, "#stale")[0])


def test_a_live_page_outlasts_a_restart(browser, cluster):
    cluster.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'b')")
    with running([*CONSOLE, cluster.conninfo()]) as link:
        browser.get(link)
        browser.find_element("name", "name").send_keys("half typed")
        cluster.stop()
        wait_until(lambda: "No connection to the database" in texts(browser, "#stale")[0])
        cluster.start().execute("SELECT mq_send('t', 'b')")
        wait_until(lambda: texts(browser, "[data-chart=lag] output") == ["2"])
        assert texts(browser, "#stale:not([hidden])") == [] and texts(browser, "#topics td")[:2] == ["t", "2"]
        assert not texts(browser, "[data-chart=sent] output")[0].startswith("-")
        assert browser.find_element("name", "name").get_property("value") == "half typed"


def test_a_chart_keeps_its_start_and_its_peak_for_days(browser, conninfo):
    with running([*CONSOLE, conninfo]) as link:
        browser.get(link)
        assert browser.execute_script("""return import(arguments[0]).then(({Chart}) => {
            const chart = new Chart(document.querySelector('[data-chart=lag]').cloneNode(true));
            chart.draw = () => {};
            for (let n = 0; n < 100000; n++) chart.add(2 * n, [['g', n == 777 ? 5000 : 1]]);
            return [chart.samples.length <= 600, chart.samples[0].at, chart.samples.at(-1).at,
                    Math.max(...chart.samples.map(sample => sample.values.get('g')))];
        })""", link + "static/chart.js") == [True, 0, 199998, 5000]


def test_search_redrive_and_seek(browser, conninfo, db, jobs):
    with running([*CONSOLE, conninfo]) as link:
        browser.get(link + "topics/t/messages")
        browser.find_element("name", "text").send_keys("job 3")
        click(browser, "Search")
        click(browser, f"…{str(jobs[3])[-8:]}")
        click(browser, "Redrive")
        assert texts(browser, "h1") == ["Redrive 1 dead letter?"]
        click(browser, "Redrive")
        assert texts(browser, "[role=status]") == ["Redrove 1 dead letter."]
        assert db.column("SELECT key FROM mq_pull('t', 'g', 1)") == ["3"]

        click(browser, "Status")
        browser.find_element("css selector", "option[value=latest]").click()
        assert not browser.find_element("name", "since").is_displayed()
        click(browser, "Review")
        assert "3 unread messages will be skipped." in texts(browser, "li")
        click(browser, "Seek")
        assert db.value("SELECT lag FROM mq_groups") == 0


def test_every_page_fits_two_widths_and_runs_no_text(browser, console, conninfo, db):
    names = {"n": AWKWARD, "long": "W" * 63}
    db.execute("SELECT mq_create_topic(%(long)s, 1), mq_subscribe(%(long)s, %(n)s), mq_subscribe(%(long)s, %(long)s)",
               names)
    db.execute("""SELECT mq_send(%(long)s, repeat(%(n)s || %(long)s, 50), repeat(%(long)s, 9), %(n)s,
                                 delay => CASE i WHEN 4 THEN interval '1 h' END) FROM generate_series(1, 4) i""", names)
    db.execute("""SELECT mq_nack(%(long)s, %(n)s, id, '1 h', %(n)s || repeat(%(long)s, 50), dead => queue_offset = 0)
                  FROM mq_pull(%(long)s, %(n)s, 2, consumer => %(n)s)""", names)
    paths = [page.url.removeprefix(f"/{TOKEN}/") for page in console.crawl()
             if page.response.mimetype == "text/html" and "order=" not in page.url]
    with running([*CONSOLE, conninfo]) as link:
        for path in paths:
            browser.get(link + path)
            for width in (1280, 390):
                set_size(browser, width)
                assert browser.execute_script("return document.documentElement.scrollWidth") <= width, path
            assert len(texts(browser, "img, script")) == 2 and browser.get_log("browser") == [], path
