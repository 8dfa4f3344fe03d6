"""The HTML report, in headless Chromium."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuad
from gpuad.reporting.charts import compute_histogram
from gpuad.values import parse_value
from gpuad.workflows import fit_report

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
)
RIGHT_ARROW_KEY = "\ue014"
END_KEY = "\ue010"
HOME_KEY = "\ue011"


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (chromium_path and driver_path):
        if os.environ.get("CI"):
            pytest.fail("needs chromium and chromedriver")
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield driver


def get_texts(browser, selector):
    """Return the trimmed text of each element that matches `selector`."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.trim())"
    return browser.execute_script(script, selector)


def assert_self_contained(browser):
    """Assert that the page renders with no request, injected markup, log entry or overflow."""
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert get_texts(browser, "[onerror], script[src]") == []
    assert browser.get_log("browser") == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def find_element(browser, selector):
    """Return the first element that matches `selector`."""
    return browser.find_element("css selector", selector)


def select_option(browser, selector, value):
    """Select the option with `value` in the <select> element that matches `selector`."""
    find_element(browser, f"{selector} option[value='{value}']").click()


def open_report(browser, report_path, viewport_width=1280):
    """Load `report_path` in a viewport of `viewport_width` CSS pixels."""
    metrics = {"width": viewport_width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(report_path.as_uri())


def parse_arguments(command):
    """Return the arguments of `command` as bash parses them, without the program name."""
    process = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True)
    return list(map(os.fsdecode, process.stdout.split(b"\0")[1:-1]))


def run_command(browser, cli, selector):
    """Run the command in the element that matches `selector`, and return its stdout."""
    exit_status, stdout, _ = cli(*parse_arguments(get_texts(browser, selector)[0]))
    assert exit_status == 0
    return stdout


@pytest.fixture
def model_path(parts_root, tmp_path):
    path = tmp_path / "part.gpuad"
    gpuad.create("patch-pca", size=48).fit(parts_root / "board/train").save(path)
    return path


def test_report_of_5000_images_ranks_paginates_and_escapes_names(browser, parts_root, tmp_path):
    detector = gpuad.create("pca", size=48, error="top").fit(parts_root / "board/train")
    markup_paths = [tmp_path / "<script>.png", tmp_path / '"><img src=x onerror=alert(1)>.png']
    for path in markup_paths:
        shutil.copy(parts_root / "flange/test/good/000.png", path)
    empty_path = tmp_path / "<b>.png"
    empty_path.touch()
    normal_paths = [parts_root / "board/test/good/000.png"] * 4997
    report_path = tmp_path / "report.html"
    gpuad.predict(detector, [*normal_paths, *markup_paths, empty_path], report=report_path)
    open_report(browser, report_path)
    assert_self_contained(browser)
    assert report_path.stat().st_size < 8e6
    assert get_texts(browser, ".summary b") == ["5000", "4997", "2", "1"]
    top_names = [Path(text).name for text in get_texts(browser, ".name")[:3]]
    assert top_names == [path.name for path in (empty_path, *markup_paths)]
    assert get_texts(browser, ".count") == ["60 of 5000"]
    find_element(browser, ".show-more").click()
    assert len(get_texts(browser, ".gallery .frame")) == 299
    assert len(get_texts(browser, "svg.histogram .threshold")) == 1


@pytest.mark.parametrize("viewport_width", [1280, 375], ids=["laptop", "phone"])
def test_report_controls_and_generated_commands(browser, cli, parts_root, tmp_path, viewport_width):
    image_directory = shutil.copytree(parts_root / "board/test", tmp_path / "it's new")
    special_path = image_directory / os.fsdecode(b"good/-a $(x) '\xe9\n.png")
    (image_directory / "good/000.png").rename(special_path)
    model_path = tmp_path / "my part.gpuad"
    gpuad.create("patch-pca", size=48).fit(parts_root / "board/train").save(model_path)
    report_path = tmp_path / "report.html"
    result = gpuad.predict(model_path, image_directory, report=report_path)
    open_report(browser, report_path, viewport_width)
    assert_self_contained(browser)
    metadata = get_texts(browser, ".metadata dd")
    assert metadata[:3] == [str(model_path), "patch-pca", str(image_directory)]
    assert find_element(browser, ".legend").is_displayed()

    find_element(browser, ".enlarge").click()
    frame = find_element(browser, "dialog .frame").rect
    box = find_element(browser, "dialog .defect-box").rect
    assert frame["width"] > 0.4 * viewport_width
    css_box = np.array([box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]])
    expected_box = result.defects[result.scores.argmax()][0].box
    assert 48 * css_box / frame["width"] == pytest.approx(expected_box, abs=0.5)
    assert find_element(browser, "dialog .heat-map").is_displayed()
    find_element(browser, "dialog .frame").click()
    assert not find_element(browser, "dialog .heat-map").is_displayed()
    find_element(browser, ".close").click()

    select_option(browser, ".filter", "pass")
    pass_count = np.sum(result.verdicts == "pass")
    assert get_texts(browser, ".gallery figcaption b") == ["pass"] * pass_count
    select_option(browser, ".filter", "all")
    select_option(browser, ".sort", "index")
    checkboxes = browser.find_elements("css selector", ".gallery .correction")
    checkboxes[result.paths.index(special_path)].click()
    update_arguments = parse_arguments(get_texts(browser, ".update code")[0])
    assert update_arguments[-2:] == ["--defects", str(special_path)]

    find_element(browser, ".rate input").send_keys(10 * RIGHT_ARROW_KEY)
    _, stdout, _ = cli(*parse_arguments(get_texts(browser, ".rate code")[0]))
    first_tokens = [line.split()[0] for line in stdout.splitlines()]
    cli_verdicts = [token for token in first_tokens if token in ("pass", "fail")]
    assert get_texts(browser, ".gallery figcaption b") == cli_verdicts
    fail_count = cli_verdicts.count("fail")
    assert fail_count > np.sum(result.verdicts == "fail")
    assert f"{fail_count} of {len(result)}" in get_texts(browser, ".rate output")[0]
    assert_self_contained(browser)

    exit_status, _, _ = cli(*update_arguments)
    assert exit_status == 0
    assert len(gpuad.load(model_path).model_.defect_scores) == 1


def test_evaluation_report_has_roc_curves_and_metrics_by_label(browser, parts_root, tmp_path):
    root = shutil.copytree(parts_root, tmp_path / "parts")
    (root / "board/test/chip").rename(root / "board/test/<i>chip")
    shutil.rmtree(root / "board/ground_truth")
    report_path = tmp_path / "report.html"
    evaluation = gpuad.evaluate(root, "pca", size=48, report=report_path)
    open_report(browser, report_path)
    assert_self_contained(browser)
    assert get_texts(browser, "h2") == ["board", "flange"]
    labels = [text.lstrip("■ ") for text in get_texts(browser, "#s0 .label-metrics td:first-child")]
    assert labels == ["good", "all defects", "<i>chip", "scratch", "stain"]
    auroc = evaluation.categories["board"].metrics["image_auroc"]
    assert get_texts(browser, "#s0 .label-metrics td:last-child")[1] == f"{auroc:.3f}"
    points = browser.execute_script(
        "return [...document.querySelector('polyline').points].map(p => [p.x, p.y])"
    )
    # The chart's origin is at (35, 200), its axes are 190 units long, and y points down.
    x, y = (np.array(points) - (35, 200)).T / 190
    assert np.trapezoid(-y, x) == pytest.approx(auroc, abs=0.005)


def test_update_commands_of_two_reports_add_up(browser, cli, parts_root, model_path, tmp_path):
    options = "--set", "min_area=3", "--set", "threshold=1e9", "--set", "false_alarm_rate=0.2"
    report_paths = {name: tmp_path / f"{name}.html" for name in ("chip", "stain")}
    for name, report_path in report_paths.items():
        directory = parts_root / "board/test" / name
        cli("predict", model_path, directory, "--report", report_path, *options)
    for report_path in report_paths.values():
        open_report(browser, report_path)
        assert not find_element(browser, ".update").is_displayed()
        find_element(browser, ".gallery .correction").click()
        browser.refresh()
        assert len(get_texts(browser, ".correction :checked")) == 1
        run_command(browser, cli, ".update code")
    detector = gpuad.load(model_path)
    assert len(detector.model_.defect_scores) == 2
    assert (detector.min_area, detector.threshold, detector.false_alarm_rate) == (3, 1e9, 0.2)


@pytest.mark.parametrize("input_type", ["files", "generator", "directory"])
def test_slider_command_inspects_only_the_images_of_the_page(
    browser, cli, parts_root, model_path, tmp_path, input_type
):
    directory = shutil.copytree(parts_root / "board/test", tmp_path / "images")
    paths = sorted(directory.rglob("*.png"))[:9]
    images = {"files": paths, "generator": iter(paths), "directory": directory}[input_type]
    result = gpuad.predict(model_path, images, report=tmp_path / "report.html")
    shutil.copy(paths[0], directory / "later.png")
    open_report(browser, tmp_path / "report.html")
    find_element(browser, ".rate input").send_keys(END_KEY)
    stdout = run_command(browser, cli, ".rate code")
    inspected_paths = [Path(token) for token in stdout.split() if token.endswith(".png")]
    assert inspected_paths == result.paths


def test_slider_updates_the_counts_and_the_line(browser, cli, parts_root, model_path, tmp_path):
    directory = shutil.copytree(parts_root / "board/test", tmp_path / "images")
    Image.new("RGB", (48, 48)).save(directory / "black.png")
    detector = gpuad.load(model_path, threshold=1e9)
    gpuad.predict(detector, directory, report=tmp_path / "report.html")
    open_report(browser, tmp_path / "report.html")
    assert get_texts(browser, ".summary .fail b") == ["1"]
    initial_x = find_element(browser, ".threshold path").rect["x"]
    find_element(browser, ".rate input").send_keys(END_KEY)
    browser.refresh()
    stdout = run_command(browser, cli, ".rate code")
    verdicts = [line.split()[0] for line in stdout.splitlines()]
    assert verdicts.count("fail") > 1
    for verdict in "pass", "fail":
        assert get_texts(browser, f".summary .{verdict} b") == [str(verdicts.count(verdict))]
    detector.set_params(threshold=None, false_alarm_rate=0.5)
    assert get_texts(browser, ".threshold text") == [f"threshold {detector.threshold_:.4g}"]
    assert get_texts(browser, ".threshold-description") == [detector.describe_threshold()]
    assert find_element(browser, ".threshold path").rect["x"] < initial_x - 100
    assert_self_contained(browser)


@pytest.mark.parametrize("min_area", [0, 800])
def test_slider_shows_the_verdicts_and_boxes_of_its_command(
    browser, parts_root, model_path, tmp_path, min_area
):
    directory = parts_root / "board/test"
    detector = gpuad.load(model_path, min_area=min_area, threshold=1e9)
    gpuad.predict(detector, directory, report=tmp_path / "report.html")
    open_report(browser, tmp_path / "report.html")
    assert get_texts(browser, ".defect-box") == []
    select_option(browser, ".sort", "index")
    for key in END_KEY, HOME_KEY:
        find_element(browser, ".rate input").send_keys(key)
        arguments = parse_arguments(get_texts(browser, ".rate code")[0])
        params = dict(argument.split("=") for argument in arguments if "=" in argument)
        detector = gpuad.load(model_path, **{name: parse_value(params[name]) for name in params})
        result = detector.inspect(directory)
        is_dropped = (result.scores > detector.threshold_) & (result.verdicts == "pass")
        assert is_dropped.any() == bool(min_area)
        assert get_texts(browser, ".gallery figcaption b") == result.verdicts.tolist()
        cards = browser.find_elements("css selector", ".gallery figure")
        box_counts = [len(card.find_elements("css selector", ".defect-box")) for card in cards]
        assert box_counts == [len(defects) for defects in result.defects]
        assert sum(box_counts) > 0


def test_fit_report_marks_the_images_that_set_the_threshold(
    browser, parts_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(fit_report, "MAX_PREVIEW_COUNT", 2)
    directory = shutil.copytree(parts_root / "board/train/good", tmp_path / "images")
    Image.new("RGB", (48, 48)).save(directory / "black.png")
    shutil.copy(directory / "000.png", directory / "copy.png")
    detector = gpuad.create("pca", size=48, false_alarm_rate=0.2).fit(directory)
    fit_report.write_fit_report(tmp_path / "report.html", detector)
    open_report(browser, tmp_path / "report.html")
    assert_self_contained(browser)
    image_count = len(detector.training_)
    outlier_count = len(detector.suspects_)
    expected_counts = [image_count, image_count - outlier_count, outlier_count]
    assert get_texts(browser, ".summary b") == list(map(str, expected_counts))
    assert set(get_texts(browser, ".gallery figcaption b")) == {"kept", "set aside"}
    assert get_texts(browser, ".pass, .placeholder") == []

    select_option(browser, ".filter", "sets the threshold")
    result = detector.training_
    names = get_texts(browser, ".gallery .name")
    scores = [result.scores[result.paths.index(Path(name))] for name in names]
    calibration = detector.model_.calibration
    rank = int(0.2 * (calibration.sample_count + 1))
    assert scores == list(calibration.scores[::-1][:rank])
    assert scores[-1] == detector.threshold_


def test_evaluation_report_marks_and_counts_mistakes(browser, parts_root, model_path, tmp_path):
    root = shutil.copytree(parts_root / "board", tmp_path / "board")
    shutil.rmtree(root / "ground_truth")
    shutil.copy(root / "test/chip/000.png", root / "test/good/wrong.png")
    (root / "test/<i>hidden").mkdir()
    shutil.copy(root / "train/good/000.png", root / "test/<i>hidden/wrong.png")
    evaluation = gpuad.evaluate(root, model=model_path, report=tmp_path / "report.html")
    [category_result] = evaluation.categories.values()
    is_anomalous = category_result.category.defective
    is_rejected = category_result.result.verdicts == "fail"
    open_report(browser, tmp_path / "report.html")
    assert_self_contained(browser)
    escape_count = np.sum(is_anomalous & ~is_rejected)
    false_alarm_count = np.sum(~is_anomalous & is_rejected)
    assert get_texts(browser, ".mistakes b") == [
        f"{escape_count} of {is_anomalous.sum()}",
        f"{false_alarm_count} of {np.sum(~is_anomalous)}",
    ]
    assert len(get_texts(browser, ".gallery .label")) == len(is_anomalous)
    assert {"image AUROC", "AP", "recall"} <= set(get_texts(browser, ".glossary dt"))
    select_option(browser, ".filter", "escape")
    assert get_texts(browser, ".gallery .highlight") == ["escape"] * escape_count
    assert "label: <i>hidden" in get_texts(browser, ".gallery .label")
    select_option(browser, ".filter", "false alarm")
    assert "test/good/wrong.png" in get_texts(browser, ".gallery .name")


@pytest.mark.parametrize("seed", range(20))
def test_no_histogram_bar_crosses_the_threshold(seed):
    rng = np.random.default_rng(seed)
    scores = rng.lognormal(0, rng.uniform(0, 2), rng.integers(1, 200)) - seed % 2
    threshold = rng.choice([*scores[:2], scores.max() + 1])
    histogram = compute_histogram({"scored": scores}, threshold)
    bars_above = [bar for bar in histogram.bars if bar.left > histogram.threshold_position - 1e-9]
    assert sum(bar.image_count for bar in bars_above) == np.sum(scores > threshold)
    assert sum(bar.image_count for bar in histogram.bars) == len(scores)
