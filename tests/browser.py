"""Headless Chromium, which downloads nothing and reaches no host but 127.0.0.1."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from waiting import until

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1366,1000",
)
_PLACE = """
const [name, glyph] = arguments
const plot = Bokeh.documents[0].get_model_by_name(name), view = Bokeh.index.get_one(plot)
const {x, y} = plot.renderers.at(-1).data_source.data, box = view.el.getBoundingClientRect()
const {x_scale, y_scale} = view.frame
return [box.x + x_scale.compute(x[glyph]), box.y + y_scale.compute(y[glyph])].map(Math.round)
"""
_TOOLTIP = """
const within = (root) => [...root.querySelectorAll("*")].flatMap(
    (each) => each.shadowRoot ? [each, ...within(each.shadowRoot)] : [each])
return within(document).filter((x) => x.matches(".bk-tooltip-row-value")).map(
    (x) => x.textContent).join("\\n")
"""


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, url):
        self.driver.get(url)
        self.await_live()

    def leave_by(self, selector):
        self.run("window.isOld = true")
        self.find(selector).click()
        until(lambda: self.run("return !window.isOld && document.readyState == 'complete'"))

    def follow(self, selector):
        self.leave_by(selector)
        self.await_live()

    def await_live(self):
        until(lambda: self.run("return document.body?.classList.contains('live')"))

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector="main"):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def await_text(self, selector, text):
        with contextlib.suppress(AssertionError):
            return until(lambda: text in self.text(selector))
        assert text in (found := self.text(selector)), f"{text!r} is not in {found!r}"

    def drawn(self, plot, column):
        """A column of the data behind the last glyphs of a plot."""
        return self.run(
            "const plot = Bokeh.documents[0].get_model_by_name(arguments[0])\n"
            "return [...plot.renderers.at(-1).data_source.data[arguments[1]]]",
            plot,
            column,
        )

    def point_at(self, plot, glyph):
        """Actions that begin with the mouse over one of a plot's last glyphs."""
        x, y = self.run(_PLACE, plot, glyph)
        actions = ActionChains(self.driver, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(x - 1, y).move_to_location(x, y)
        return actions

    def tooltip(self):
        return self.run(_TOOLTIP)

    def errors(self):
        """Since the last call."""
        return [x["message"] for x in self.driver.get_log("browser") if x["level"] == "SEVERE"]


@contextlib.contextmanager
def browsing():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not (chromium and (chromedriver := shutil.which("chromedriver"))):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location, options.accept_insecure_certs = chromium, True
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS + ("--no-sandbox",) * (os.geteuid() == 0):
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as patch:
        # Given the driver's path, Selenium does not start its manager; these hold if it ever does.
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        driver = webdriver.Chrome(options, webdriver.ChromeService(chromedriver))
    with driver:
        yield Browser(driver)
