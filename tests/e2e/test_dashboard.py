"""The dashboard, in a real browser, on real jobs."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect
from support.browser import chromium, photograph
from support.cluster import digest, members, probe, until
from support.elastic import elastic, with_output
from support.gpus import Machine
from support.hostile import ESCAPE, FORMULA, HTML, hostile_job
from support.scripts import tiny_script


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a cluster's link. Afterwards, nothing may have failed or come from elsewhere."""
    faults, pages = [], []

    def open_link(cluster, link=None, **options):
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        origin = (cluster.info["http_url"], "blob:", "data:")
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.goto(link or cluster.cli("dashboard").stdout.strip())
        pages.append(page)
        return page

    yield open_link
    for page in pages:
        page.close()
    assert faults == []


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(page, name):
    return page.locator(".figure", has=page.get_by_text(name, exact=True)).locator("dd")


def traces(page):
    script = "(document.querySelector('.js-plotly-plot')?.data ?? []).map(t => [t.name, t.x, t.y])"
    return {name: list(zip(x, y, strict=True)) for name, x, y in page.evaluate(script)}


def test_a_job_that_is_killed_and_resized(cluster, faults, visit):
    spec = {"name": "watched", "env": {"KEY": "hunter"}}
    policy = {"every_steps": 25, "keep": 50}
    job = cluster.submit(
        with_output(
            elastic(faults.option, workers="1:3", eval_every_steps=20, checkpoint=policy, spec=spec)
        )
    )
    cluster.submit(probe(workers=7, replicas=8, spec={"name": "too-big"}))
    page = visit(cluster)
    assert "token" not in page.url
    expect(region(page, "Queue")).to_contain_text(re.compile("too-big.*the cluster has only 6"))
    expect(region(page, "Running")).to_contain_text("training on 3 workers")
    photograph(page, "jobs")
    page.get_by_role("link", name="watched").click()
    workers = region(page, "Memory per worker").locator("tbody tr")
    expect(workers).to_have_text([re.compile(r"[\d.]+ MiB[\d.]+ MiB")] * 3)

    # From here on the page is never loaded again.
    os.kill(members(cluster.await_training(job, 3))[1]["pid"], signal.SIGKILL)
    expect(region(page, "Events")).to_contain_text("killed by signal 9")
    cluster.await_training(job, 3)
    cluster.cli("resize", job, 2)
    cluster.await_training(job, 2)
    expect(workers).to_have_count(2)
    until(lambda: "eval_loss" in traces(page), "an evaluation")
    photograph(page, "job")
    status = cluster.json("pause", job)
    expect(page.locator(".badge")).to_have_text("paused")

    points = cluster.points(job)
    losses = [(point["step"], point["values"]["loss"]) for point in points]
    until(lambda: traces(page)["workers"][-1][0] == status["step"], "the last step")
    shown = traces(page)
    assert set(shown["loss"]) <= set(losses)
    assert len(shown["loss"]) >= min(1000, len(losses))
    counts = [point["workers"] for point in points]
    changes = [i + 1 for i in range(1, len(counts)) if counts[i] != counts[i - 1]]
    assert len(changes) == len(shown["resize"]) == 3
    assert [step for step, _ in shown["resize"]] == pytest.approx(changes, abs=len(losses) // 1000)
    ((failed_at, _),) = shown["failure"]
    assert changes[0] - 30 < failed_at <= changes[0]
    saved = cluster.json("checkpoint", "list", job)["checkpoints"]
    assert sorted(step for step, _ in shown["checkpoint"]) == [each["step"] for each in saved]
    expect(region(page, "Checkpoints")).to_contain_text(digest(status))
    expect(figure(page, "Same bits")).to_have_text(re.compile(r"^yesverified up to step \d+"))
    expect(figure(page, "Time training")).to_have_text(re.compile(r"^[1-9]\d%of"))
    # The fault makes each forward pass slow.
    phases = region(page, "Where a step's time goes")
    expect(phases).to_contain_text(re.compile(r"Compute[\d.]+ ms([5-9]\d|100)%"))
    expect(region(page, "Logs")).to_contain_text("[0] hello")
    assert "hunter" not in page.content()

    chart = page.locator(".nsewdrag").last.bounding_box()
    page.mouse.move(chart["x"] + chart["width"] / 2, chart["y"] + 20)
    page.mouse.down()
    page.mouse.move(chart["x"] + chart["width"] * 0.8, chart["y"] + 20, steps=5)
    page.mouse.up()
    until(lambda: traces(page)["loss"][0][0] > len(losses) / 3, "the zoomed range")

    cluster.cli("resume", job, "--set", "training.optimizer.lr=0.01")
    expect(figure(page, "Same bits")).to_have_text("no")
    expect(page.get_by_text("Same bits ended: training.optimizer.lr changed")).to_be_visible()
    cluster.cancel_all()


def test_users_text_stays_text_and_nodes_show_their_memory(new_cluster, visit, tmp_path):
    cluster = new_cluster().up(1)
    machine = Machine(tmp_path / "gpus", ["Model A"] * 2)
    cluster.add_node("<b>gpus", "--label", f"{FORMULA[1:]}={HTML}{ESCAPE}", **machine.env)
    cluster.train(hostile_job())
    cluster.submit({"name": "holder", "command": ["sleep", "600"], "launch": "torchrun"})
    page = visit(cluster)
    injected = page.locator("main img, main b, main a:not([href^='#/'])")
    page.get_by_role("link", name=HTML).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
    expect(region(page, "Logs")).to_contain_text(HTML + r"\x1b]0;title\x07")
    page.get_by_label(FORMULA).check()
    expect(page.locator(".annotation-text")).to_contain_text([FORMULA, f"eval_{HTML}"])
    expect(injected).to_have_count(0)

    page.get_by_role("link", name="Nodes").click()
    node = region(page, "<b>gpus")
    expect(node).to_contain_text(HTML)
    expect(node.locator("tbody tr")).to_have_text([re.compile("B of 16.0 GiB(holder|free)")] * 2)
    expect(node.get_by_role("link", name="holder")).to_be_visible()
    expect(injected).to_have_count(0)
    photograph(page, "nodes")


def test_dark_narrow_and_by_keyboard(cluster, visit):
    cluster.train(probe(spec={"name": "pocket"}))
    page = visit(cluster, color_scheme="dark", viewport={"width": 380, "height": 700})
    link = page.get_by_role("link", name="pocket")
    expect(link).to_be_visible()
    for _ in range(20):
        page.keyboard.press("Tab")
        if link.evaluate("link => link === document.activeElement"):
            break
    # The table is drawn again for a new row, and the focus stays where it was.
    cluster.train(probe(spec={"name": "newer"}))
    expect(page.get_by_role("link", name="newer")).to_be_visible()
    expect(link).to_be_focused()
    photograph(page, "jobs-narrow")
    page.keyboard.press("Enter")
    until(lambda: "loss" in traces(page), "the chart")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 27)")
    photograph(page, "job-narrow")


def test_signing_in_and_out_and_losing_the_coordinator(new_cluster, visit):
    cluster = new_cluster().up(1)
    page = visit(cluster, cluster.info["http_url"])
    for secret, reason in [("wrong", "wrong"), (cluster.new_token("n", "--role", "agent"), "role")]:
        page.get_by_label("Token").fill(secret)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(reason)
    photograph(page, "sign-in")
    page.get_by_label("Token").fill(cluster.new_token("ana", "--role", "viewer"))
    page.keyboard.press("Enter")
    expect(figure(page, "Slots in use")).to_contain_text("0 of 1")
    cluster.cli("token", "revoke", "ana")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()

    page = visit(cluster)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    cluster.cli("down")
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the coordinator")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_fork_is_drawn_from_its_parent_with_audits_repairs_and_rollbacks(cluster, faults, visit):
    faults.clear()
    faults.set("parameter.flip.1")
    spec = probe(faults.option, steps=30, workers=3, audit_every_steps=10, spec={"name": HTML})
    parent = cluster.train(spec)["id"]
    page = visit(cluster)
    page.get_by_role("link", name=HTML).click()
    until(lambda: "repair" in traces(page), "the marks")
    assert [step for step, _ in traces(page)["audit"]] == [2, 10, 20, 30]
    assert [step for step, _ in traces(page)["repair"]] == [0]
    expect(figure(page, "Same bits")).to_have_text("yesverified up to step 30")

    faults.set("parameter.flip.1")
    words = ["--step", 12, "--workers", 2, "--name", "child", "--set", "training.optimizer.lr=0.01"]
    fork = cluster.wait(cluster.cli("fork", parent, *words).stdout.strip())["id"]
    page.goto(page.url.replace(parent, fork))
    expect(page.locator("main")).to_contain_text(f"A fork of {HTML} at step 12")
    until(lambda: "fork" in traces(page), "the fork's curves")
    shown = traces(page)
    script = "document.querySelector('.js-plotly-plot').data.find(t => t.legendgroup === 'parent')"
    first = page.evaluate(script)
    inherited = list(zip(first["x"], first["y"], strict=True))
    assert inherited == [(step, values["loss"]) for step, values in cluster.values(parent)]
    assert shown["loss"][:12] == inherited[:12]
    assert shown["loss"][13] != inherited[13]
    assert [step for step, _ in shown["fork"] + shown["rollback"]] == [12, 0]
    expect(region(page, "Events")).to_contain_text("The job goes back to step 0")
    photograph(page, "fork")

    cluster.cli("delete", parent)
    expect(page.locator("main")).to_contain_text(f"A fork of the deleted job {parent}")


def test_chosen_jobs_are_compared(cluster, visit):
    spec = probe(steps=60, eval_every_steps=10, spec={"name": "sweep", "env": {"KEY": "hunter"}})
    grid = ["--grid", "training.optimizer.lr=0.1,0.01,0.001"]
    jobs = [
        cluster.wait(job)
        for job in cluster.cli("submit", cluster.write(spec), *grid).stdout.split()
    ]
    hostile = cluster.train(hostile_job())
    page = visit(cluster)
    for job in jobs:
        page.get_by_role("checkbox", name=job["id"]).check()
    page.get_by_role("link", name="Compare 3 selected").click()

    def curves(metric):
        return {
            job["name"]: [
                (step, each[metric]) for step, each in cluster.values(job["id"]) if metric in each
            ]
            for job in jobs
        }

    until(lambda: traces(page), "the chart")
    assert traces(page) == curves("loss")
    settings = region(page, "Settings that differ")
    expect(settings.get_by_role("rowheader")).to_have_text(
        ["state", "step", "training.optimizer.lr"]
    )
    expect(settings.locator("code")).to_have_text(["0.1", "0.01", "0.001"])
    best = region(page, "Metrics").get_by_role("row", name=re.compile("^eval_loss best"))
    lowest = [min((value, step) for step, value in curve) for curve in curves("eval_loss").values()]
    expect(best.get_by_role("cell")).to_have_text(
        [f"{value:.4g} at step {step}" for value, step in lowest]
    )
    expect(best.locator(".winner")).to_have_text(f"{min(lowest)[0]:.4g}")
    photograph(page, "compare")

    page.get_by_role("combobox", name="Metric").select_option("eval_loss")
    expected = curves("eval_loss")
    until(lambda: traces(page) == expected, "the other metric")
    page.goto(page.url.replace(jobs[0]["id"], hostile["id"]).replace("eval_loss", "loss"))
    expect(settings).to_contain_text(HTML)
    expect(region(page, "Metrics")).to_contain_text(FORMULA)
    expect(page.locator(".legendtext", has_text="img")).to_have_text(HTML)
    expect(page.locator("main img, main b, main a:not([href^='#/'])")).to_have_count(0)
    assert "hunter" not in page.content()


def test_a_bar_updates_in_place_and_a_traceback_keeps_its_lines(cluster, visit, tmp_path):
    before = f"""
        for count in (1, 2):
            print(f"\\r{{count}} of 2", end="")
            while not os.path.exists(f"{tmp_path}/{{count}}"):
                time.sleep(0.01)
        print()
    """
    cluster.submit(
        tiny_script(tmp_path, before, loss="lambda *_: 1 / 0", steps=1)
        | {"name": "barred", "max_restarts": 0}
    )
    page = visit(cluster)
    page.get_by_role("link", name="barred").click()
    for count in (1, 2):
        expect(page.get_by_role("log").locator("div")).to_have_text([f"[0] {count} of 2"])
        (tmp_path / str(count)).touch()
    expect(page.locator("p.failed")).to_have_text(
        re.compile(r"ZeroDivisionError: division by zero$")
    )
    assert (
        page.locator("p.failed ~ pre")
        .inner_text()
        .startswith("Traceback (most recent call last):\n")
    )
