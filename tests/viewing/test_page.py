"""The status page, in real Chromium."""

import re
import signal
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support.processes import MFU_AGENT
from tests.support.reports import job
from tests.support.servers import fetch
from tests.viewing.scenes import HOSTILE, hostile_job, hot_job, job_without_mfu, overheat

pytestmark = pytest.mark.xdist_group("chromium")

# The centre of the map's red pixels, in the window, and how many of them there are.
_FIND_RED = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const box = canvas.getBoundingClientRect();
  let x = 0, y = 0, count = 0;
  for (let i = 0; i < data.length; i += 4) {
    if (data[i] < data[i + 2] + 100) continue;
    x += (i / 4) % canvas.width; y += Math.floor(i / 4 / canvas.width); count++;
  }
  return [box.left + x / count, box.top + y / count, count];
}"""


def colour(locator):
    text = locator.evaluate("node => getComputedStyle(node).backgroundColor")
    return [int(part) for part in text[4:-1].split(",")]


def test_an_empty_page_says_how_to_start_and_then_follows_the_first_run(serve, page):
    served = serve()
    page.goto(served.url)
    expect(page.locator("#empty")).to_contain_text("MFU_AGENT_ADDRESS=127.0.0.1:9470")
    expect(page.locator("#empty")).to_be_visible()

    scripts = served.train(job(2), steps=2, mfu=0.4)
    expect(page.locator("#mfu b")).to_have_text("40.0%")
    expect(page.locator("#empty")).to_be_hidden()
    expect(page.locator("#findings")).to_contain_text("No findings")

    page.evaluate("getSelection().selectAllChildren(document.querySelector('#title h1'))")
    served.train(scripts, steps=2, mfu=0.2)
    expect(page.locator("#mfu b")).to_have_text("30.0%")
    assert page.evaluate("getSelection().toString()") == "run"


def test_a_lower_bound_is_shown_as_one(serve, page):
    served = serve()
    served.train(job(2, uncounted="FusedMlp is not counted"), steps=3, mfu=0.31)
    page.goto(served.url)
    expect(page.locator("#mfu b")).to_have_text("≥ 31.0%")
    expect(page.locator("#mfu-key")).to_have_text("a lower bound")
    expect(page.locator("#findings")).to_contain_text("at least 31.0%: FusedMlp is not counted")


def test_a_run_shows_its_figures_history_losses_and_hot_gpu(serve, page):
    served = serve()
    hot_job(served)
    page.goto(served.url)

    expect(page.locator("#tokens_per_second b")).to_have_text("2,000")
    expect(page.locator("#step_seconds")).to_contain_text("1 s6 steps")
    expect(page.locator(".finding.critical")).to_contain_text("GPU overheatingrank 5, node0, GPU-5")
    assert page.title() == "40.0% · llama · mfu-agent"
    for chart in ("#mfu-chart", "#tokens-chart"):
        assert page.locator(f"{chart} path").get_attribute("d").count(",") == 6
    page.locator("#tokens-chart").hover()
    expect(page.locator("#tip")).to_contain_text("2,000 tokens/s")

    shares = [float(text[:-1]) for text in page.locator("#losses li b").all_inner_texts()]
    assert shares[0] == 40 and sum(shares) == pytest.approx(100, abs=0.2)
    expect(page.locator("#losses")).to_contain_text("Waiting for the slowest GPU")
    expect(page.locator(".flagged")).to_contain_text("rank 5 · hw_thermal1098 MHz91 °C")
    colours = [colour(tile) for tile in page.locator(".tile").all()]
    assert [red > blue for red, _, blue in colours] == [rank == 5 for rank in range(8)]


def test_the_gpus_own_activity_has_its_own_figure_and_splits_the_rest(serve, page):
    served = serve()
    scripts = served.train(job(1, activity_problem="This GPU has none."), steps=1)
    page.goto(served.url)
    expect(page.locator("#losses")).to_contain_text("No tensor activity: This GPU has none.")
    expect(page.locator("#tensor_ratio")).to_have_count(0)
    served.train([scripts[0].measure(0.45, 0.2).measure(0.45, 0.2)], steps=1)
    expect(page.locator("#tensor_ratio b")).to_have_text("45.0%")
    expect(page.locator("#losses li b")).to_have_text(["40.0%", "20.0%", "35.0%", "5.0%"])


def test_the_precision_mix_is_by_flops(serve, page):
    served = serve()
    served.train(served.train(job(1), steps=1), steps=3, precision="fp8")
    page.goto(served.url)
    expect(page.locator("#precision li")).to_have_text(["BF1625.0%", "FP875.0%"])


def test_what_is_unknown_is_a_dash_with_its_reason(serve, page):
    served = serve()
    job_without_mfu(served)
    page.goto(served.url)
    expect(page.locator("#tokens_per_second b")).to_have_text("500")
    expect(page.locator("#mfu b")).to_have_text("\N{EN DASH}")
    expect(page.locator("#findings")).to_contain_text("set MFU_AGENT_PEAK_TFLOPS")
    expect(page.locator("#gpu-tiles")).to_contain_text("mfu-agent doctor")


def test_the_worst_run_opens_first_and_the_others_are_a_click_away(serve, page):
    served = serve()
    served.train(job(1, run="alpha"), mfu=0.25)
    hot_job(served, run="beta")
    page.goto(served.url)
    expect(page.locator("#runs a")).to_have_text(["beta", "alpha"])
    expect(page.locator("#title h1")).to_have_text("beta")

    page.fill("#filter", "ALP")
    expect(page.locator("#runs a")).to_have_text(["alpha"])
    page.click("#runs a")
    page.reload()
    expect(page.locator("#mfu b")).to_have_text("25.0%")

    page.goto(f"{served.url}/#run=gamma")
    expect(page.locator("#gone")).to_contain_text("No run is called gamma")
    expect(page.locator("#run")).to_be_hidden()


def test_names_stay_text_and_fit_a_phone(serve, page):
    served = serve()
    hot_job(served, run="x" * 250)
    hostile_job(served)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(served.url)
    for name in ("x" * 250, HOSTILE):
        page.locator("#runs a", has_text=name[:10]).click()
        expect(page.locator("#title h1")).to_have_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for place in ("#title p", "#findings", "#losses", "#precision", ".host h3"):
        assert HOSTILE in page.locator(place).text_content()
    assert page.locator("main img").count() == 0


def test_it_says_when_the_aggregator_is_lost_and_recovers(serve, page):
    served = serve()
    hot_job(served)
    page.goto(served.url)
    expect(page.locator("#connection")).to_have_text("live")
    served.stop()
    expect(page.locator("#lost")).to_contain_text("Lost the aggregator. What you see is from")
    expect(page.locator("#lost")).to_be_visible()
    expect(page.locator("#mfu b")).to_have_text("40.0%")
    served.start()
    expect(page.locator("#lost")).to_be_hidden()


def test_it_asks_for_the_token_and_keeps_it_for_the_tab(serve, page):
    served = serve(http_token="open-sesame")
    hot_job(served)
    page.goto(served.url)
    expect(page.locator("#login")).to_be_visible()
    expect(page.locator("#refused")).to_be_hidden()
    page.fill("#token", "wröng ✗")
    page.keyboard.press("Enter")
    expect(page.locator("#refused")).to_be_visible()
    page.fill("#token", " open-sesame ")
    page.keyboard.press("Enter")
    expect(page.locator("#mfu b")).to_have_text("40.0%")
    page.reload()
    expect(page.locator("#mfu b")).to_have_text("40.0%")
    assert "sesame" not in page.url


def test_the_theme_follows_the_system_until_it_is_chosen(serve, page):
    page.emulate_media(color_scheme="dark")
    page.goto(serve().url)
    assert max(colour(page.locator("body"))) < 50
    page.click("#theme")
    page.reload()
    assert min(colour(page.locator("body"))) > 200


def test_it_works_behind_a_path_prefix(serve, page):
    served = serve()
    hot_job(served)

    def proxy(route):
        if "/team/mfu/" not in route.request.url:
            return route.abort()
        path = route.request.url.replace("/team/mfu/", "/")
        kinds = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
        route.fulfill(body=fetch(path), content_type=kinds.get(path.split(".")[-1], "text/html"))

    page.route("**/*", proxy)
    page.goto(f"{served.url}/team/mfu/")
    expect(page.locator("#mfu b")).to_have_text("40.0%")
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.slow
def test_one_hot_gpu_can_be_found_among_16384(serve, page):
    served = serve()
    hot_job(served, world=16_384, hot=12_345, steps=1)
    page.goto(served.url)
    expect(page.locator("#gpu-note")).to_have_text("16,384 on 2,048 hosts · 1 flagged")
    expect(page.locator("#gpu-slowest tbody tr").first).to_contain_text("node1543123451098 MHz60%")

    canvas = page.locator("#gpu-map")
    canvas.scroll_into_view_if_needed()
    assert canvas.bounding_box()["height"] <= 480
    x, y, pixels = canvas.evaluate(_FIND_RED)
    assert 16 <= pixels <= 64
    page.mouse.move(x, y)
    expect(page.locator("#tip")).to_contain_text("Rank 12345 on node1543")


def test_a_run_leads_with_its_largest_losses(serve, page):
    served, [script] = serve(), job(1)
    script.totals.padding_tokens = 1500  # Of the 6,000 in six steps.
    served.train([script], 6)
    page.goto(served.url)
    expect(page.locator("#verdict")).to_contain_text("1. PaddingPack sequences")
    expect(page.locator("#verdict")).to_contain_text("costs 25.0%")
    expect(page.locator("#verdict-section h2")).to_have_text("Largest losses, and what to change")
    assert page.locator("main").inner_text().count("Pack sequences") == 1


def test_a_loss_with_no_finding_is_no_all_clear_and_neighbours_differ_in_colour(serve, page):
    served, [script] = serve(), job(1)
    script.totals.phase_seconds.update(checkpoint=2.0, eval=1.0, logging=0.5)
    script.totals.wall_seconds = 3.5
    served.train([script], 12)
    page.goto(served.url)
    expect(page.locator("#verdict")).to_contain_text("1. checkpoint")
    expect(page.locator("#findings-section")).to_be_hidden()
    colours = [colour(part) for part in page.locator("#losses .bar i").all()]
    assert len(colours) == 5 and all(one != other for one, other in pairwise(colours))


def test_the_costliest_finding_comes_first(serve, page):
    served, scripts = serve(), job(64)
    for place, script in enumerate(scripts[:40:8]):
        overheat(script)
        script.gpu.step_clock_hertz = (1100 - 50 * place) * 1e6
    served.train(scripts, 6)
    page.goto(served.url)
    expect(page.locator("#findings .finding").first).to_contain_text("rank 32, node4")
    expect(page.locator("#more-count")).to_have_text("2 more findings")


def test_on_a_phone_the_slowest_gpus_fit_and_a_tap_leaves_its_tip(serve, browser):
    served = serve()
    hot_job(served, world=128)
    page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True)
    page.goto(served.url)
    expect(page.locator("#gpu-slowest")).to_contain_text("hw_thermal")
    assert page.locator("#gpu-slowest").evaluate("box => box.scrollWidth <= box.clientWidth")
    page.locator("#gpu-map").scroll_into_view_if_needed()
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    page.touchscreen.tap(*page.locator("#gpu-map").evaluate(_FIND_RED)[:2])
    expect(page.locator("#tip")).to_contain_text("Rank 5 on node0")
    expect(page.locator("#tip")).to_be_visible()
    page.locator("#gpu-note").tap()
    expect(page.locator("#tip")).to_be_hidden()
    page.close()


def test_the_demo_shows_parts_a_profile_and_a_bound_and_ends_as_finished(processes, page):
    demo = processes.start(*MFU_AGENT, "demo", "--seconds", 600, "--http", "127.0.0.1:0")
    demo.wait_for_output("Metrics:")
    url = re.search(r"Status page: (\S+)", demo.output)[1]
    with page.expect_response("**/api/v1/final"):
        page.goto(f"{url}/#run=demo-simulated")
    expect(page.locator("#step-parts")).to_contain_text("Backward")
    expect(page.locator("#profile-account")).to_contain_text("memory-bound kernels22.0%")
    expect(page.locator("#runs")).to_contain_text("≥ 4")
    demo.send_signal(signal.SIGINT)
    demo.finish()
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/runs")):
        expect(page.locator("#title .finished")).to_be_visible()
    expect(page.locator("#connection")).to_have_text("ended")
    expect(page.locator("#lost")).to_be_hidden()
