"""The report's page in Chromium: what its script draws, which test_report.py cannot see."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from runs import PATIENCE_S, TRAINER

webdriver = pytest.importorskip("selenium.webdriver", reason="selenium is not installed")
CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
if not (CHROMIUM and DRIVER):
    pytest.skip("needs chromium and chromedriver; see scripts/test --with-browser", allow_module_level=True)

# The first frame lays the charts out, and they draw themselves once they know their size.
TWO_FRAMES = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
LOSS_CHART = ".lead .plot[aria-label=Loss]"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, page, *runs):
        subprocess.run([TRAINER, "report", *runs, "--out", page], check=True, timeout=PATIENCE_S)
        self.show(page)

    def show(self, page):
        self.driver.get(page.as_uri())
        self.driver.execute_async_script(TWO_FRAMES)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return [element.get_property("textContent") for element in self.all(selector)]

    def curves(self, plot):
        """The points of each line, in pixels."""
        paths = [line.get_attribute("d") for line in plot.find_elements("css selector", "path.line")]
        return [[tuple(map(float, point.split())) for point in path.removeprefix("M").split("L")] for path in paths]

    def tags(self):
        return self.driver.execute_script("return [...document.querySelectorAll('*')].map((each) => each.tagName)")

    def opening_table(self):
        """Its columns, by heading."""
        headings, cells = (self.texts(f"body > section:first-of-type {tag}") for tag in ("th", "td"))
        return {heading: cells[index :: len(headings)] for index, heading in enumerate(headings)}

    def point_at(self, element):
        webdriver.ActionChains(self.driver, duration=0).move_to_element(element).perform()


@pytest.fixture(scope="module")
def driver():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # The page is a file, so the browser gets no network at all.
    offline = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
    # Chromium does not start as root with its sandbox.
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for argument in "--headless", "--window-size=1400,1000", *offline, *as_root:
        options.add_argument(argument)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("no_proxy", "localhost,127.0.0.1")  # where the driver listens
        with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
            yield driver


@pytest.fixture
def browser(driver):
    """The console gets uncaught errors, bad SVG attributes, and whatever the page's security policy blocks."""
    yield Browser(driver)
    assert driver.get_log("browser") == []


def write_run(folder, losses, name="held out", span="forward", field="rho"):
    start = {"event": "start", "world_size": 1, "device": "cpu", "precision": "fp32", "total_steps": 9, "step": 0}
    rest = {field: 0.5, "step_s": 1, "spans": {span: {"mean": 0.5, "max": 0.5}}}
    steps = [{"event": "step", "step": step, "loss": loss} | rest for step, loss in enumerate(losses, start=1)]
    records = [start, *steps, {"event": "eval", "step": len(losses), "name": name, "loss": 2}]
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def shares(values):
    """How far each value lies on the way from the first to the last, which no linear axis changes."""
    return [(value - values[0]) / (values[-1] - values[0]) for value in values]


def test_every_chart_of_a_real_run_is_drawn_and_the_loss_is_the_logged_one(lab, browser):
    run = lab.run(lab.config(data={"eval": lab.stream(4)}, eval={"every": 2}))
    browser.open(lab.path("page.html"), run.output)

    plots = browser.all(".plot")
    assert {"Loss", "Learning rate", "Gradient norm", "Time per span"} <= {plot.accessible_name for plot in plots}
    for plot in plots:
        assert max(map(len, browser.curves(plot)), default=0) > 1, plot.accessible_name

    losses = [record["loss"] for record in run.records("step")]
    across, down = zip(*browser.curves(browser.all(LOSS_CHART)[0])[0])
    assert shares(across) == pytest.approx(shares(range(len(losses))))
    assert shares(down) == pytest.approx(shares(losses), abs=1e-2)
    assert (down[-1] > down[0]) == (losses[-1] < losses[0])
    line = browser.all(f"{LOSS_CHART} path.line")[0]
    assert line.is_displayed() and line.value_of_css_property("stroke") != "none"


def test_the_controls_work(tmp_path, browser):
    runs = write_run(tmp_path / "a", [1000, 100, 10, 1]), write_run(tmp_path / "b", [8, 4, 2, 1])
    browser.open(tmp_path / "page.html", *runs)
    plot = browser.all(LOSS_CHART)[0]
    assert len(browser.curves(plot)) == 2

    browser.point_at(plot)
    assert browser.texts(".readout b") == ["100", "4"]
    browser.all("input[type=checkbox]")[1].click()
    next(button for button in browser.all(".lead button") if button.text == "log").click()
    [curve] = browser.curves(plot)
    assert shares([down for _, down in curve]) == pytest.approx([0, 1 / 3, 2 / 3, 1], abs=1e-3)


def test_hostile_names_stay_text(tmp_path, browser):
    def markup(mark):
        return f"\"'><img src=x onerror=window.harmed=1><!--<script>{mark}&amp;"

    def tags(**names):
        folder = tmp_path / names.pop("folder")
        browser.open(tmp_path / "page.html", write_run(folder, [3, 2, 1], **names), other)
        browser.point_at(browser.all(LOSS_CHART)[0])
        return browser.tags()

    other = write_run(tmp_path / "other", [2, 1, 1])
    plain = tags(folder="plain", name="a", span="b", field="c")
    closing = "</script><script>window.harmed=1</script>"
    names = {"folder": markup(0)} | {key: markup(key) + closing for key in ("name", "span", "field")}
    assert tags(**names) == plain
    assert browser.driver.execute_script("return window.harmed") is None
    assert names["folder"] in browser.texts(".readout .name")
    shown = " ".join(browser.texts(".card"))
    assert [name for name in names.values() if name not in shown] == []


def test_hostile_settings_samples_and_rollouts_stay_text(tmp_path, browser):
    def show(parent, text):
        parent.mkdir()
        for name in "ab":
            run = write_run(parent / name, [3, 2, 1])
            config = {"branch": None, "log": {}, "same": 1, "data": {text("key"): text("value" + name)}}
            (run / "trainer.json").write_text(json.dumps(config))
            prompts = text("prompt"), [{"role": text("role"), "content": text("turn")}]
            with (run / "metrics.jsonl").open("a") as file:
                for step, prompt in enumerate(prompts, start=2):
                    print(
                        json.dumps({"event": "sample", "step": step, "prompt": prompt, "text": text(f"sample{step}")}),
                        file=file,
                    )
            (run / "rollouts").mkdir()
            for step in 1, 3, 4:
                rollout = {
                    "sample": 0,
                    "prompt_text": text("task"),
                    "text": text(f"rollout{step}"),
                    "reward": step,
                    "advantage": None,
                }
                (run / f"rollouts/step-{step}.jsonl").write_text(json.dumps(rollout) + '\n{"sample": 1, "te')
        browser.open(tmp_path / "page.html", parent)
        seen = browser.texts("body > :not(script)")
        for steps in browser.all("select"):
            steps.find_element("css selector", "option").click()
        return browser.tags(), " ".join(seen + browser.texts("body > :not(script)"))

    def hostile(mark):
        return (
            f"\"'></script></p></td><img src=x onerror=window.harmed=1><!--<script>{mark}&amp;\u2028\u202e{{{{runs}}}}"
        )

    tags, shown = show(tmp_path / "hostile", hostile)
    assert browser.driver.execute_script("return window.harmed") is None
    marks = ["key", "valuea", "valueb", "prompt", "role", "turn", "sample2", "sample3", "task", "rollout1", "rollout3"]
    assert [mark for mark in marks if hostile(mark) not in shown] == [] and "rollout4" not in shown
    assert tags == show(tmp_path / "plain", str)[0]
    assert list(browser.opening_table().items())[:2] == [("Run", ["a", "b"]), ("data.key", ["valuea", "valueb"])]


def test_the_manuals_sweep(lab, browser):
    """Its commands as they stand, but for a twentieth of the steps."""
    docs = Path(__file__).resolve().parents[2] / "docs"
    script = "".join(re.findall(r"```sh\n(.*?)```", (docs / "sweeps.md").read_text(), re.DOTALL))
    script = re.sub(
        r"(duration|every|decay|warmup|step)(\": |=|-)(\d+)", lambda m: f"{m[1]}{m[2]}{int(m[3]) // 20}", script
    )
    (lab.folder / "docs").symlink_to(docs)
    env = os.environ | lab.cache | {"PATH": f"{Path(TRAINER).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", script], cwd=lab.folder, env=env, check=True, timeout=PATIENCE_S)
    browser.show(lab.folder / "runs/sweep/report.html")

    table = browser.opening_table()
    assert table["Run"] == ["cooled", "lr-1e-3", "lr-3e-2", "lr-3e-3"]
    assert list(table)[1:4] == ["branch", "duration", "optimizer.lr"] and table["branch"][0] == "lr-3e-3/step-10"
    assert table["optimizer.lr"] == ["0.003", "0.001", "0.03", "0.003"]
    losses = []
    for name in table["Run"]:
        records = map(json.loads, (lab.folder / "runs/sweep" / name / "metrics.jsonl").read_text().splitlines())
        losses.append([record["loss"] for record in records if record["event"] == "eval"][-1])
    assert list(map(float, table["Evaluation loss"])) == pytest.approx(losses, rel=1e-4)
    assert float(*browser.texts(".best")) == pytest.approx(min(losses), rel=1e-4)
    assert [text.startswith("The run ") for text in browser.texts(".written")] == [True] * 4
