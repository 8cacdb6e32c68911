from html.parser import HTMLParser

import pytest
import torch

import parelm
from parelm.core.units import format_change

from support import examples, tiny

MARKUP = '<script>alert("x")</script> & </pre><img src=x> '


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "train.txt").write_text(MARKUP * 60)
    (folder / "valid.txt").write_text(MARKUP * 12)
    start = parelm.load(trained).save(folder / "<img> & co")
    recipe = tiny.recipe(model=str(start), methods=[examples.PRUNE, "qat"], steps=20, optimizer={"lr": 0.01})
    return parelm.train(
        recipe,
        {"export": "onnx", "report.speed": True},
        data=folder / "train.txt",
        valid=folder / "valid.txt",
        out=folder / "<i>run",
    )


@pytest.mark.slow
def test_the_page_stands_alone_and_users_text_stays_text(run):
    page = Page(run.folder / "report.html")
    assert not {"script", "img", "link", "i"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert run.report["sample"]["prompt"].startswith("<script>")
    for text in (
        "<i>run",
        "<img> & co",
        *(run.report[key]["prompt"] + run.report[key]["continuation"] for key in ("first_sample", "sample")),
    ):
        assert text.replace("\r", "\n") in page.text


def test_the_page_has_its_charts_and_the_reports_figures(run):
    page, (stage,) = Page(run.folder / "report.html"), run.report["stages"]
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (5, 2)
    assert all(f"a second in {runtime}" in page.text for runtime in ("PyTorch", "ONNX Runtime"))
    for figure in (
        stage["valid"]["bits_per_byte"],
        stage["other"]["bits_per_byte"],
        stage["divergence"]["nats"],
    ):
        assert f"{figure:.4f}" in page.text
    assert "blocks.1.ffn.up.weight64 × 32q8_0" in page.text


def test_divergence_is_the_mean_kl_from_the_original(run):
    original, final = parelm.load(run.report["originals"][0]["name"]), parelm.load(run)
    ids = torch.tensor(original.tokenizer.encode(MARKUP * 12)[:512]).view(-1, 16)
    ours, theirs = (
        bundle.model.log_probs(bundle.model(ids).hidden).flatten(0, 1) for bundle in (final, original)
    )
    expected = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    assert run.report["stages"][0]["divergence"]["nats"] == pytest.approx(expected, rel=1e-4)
    assert run.report["exports"][0]["divergence"]["nats"] == pytest.approx(expected, rel=0.02)


def test_other_text_shows_what_was_forgotten(trained, text, tmp_path):
    (tmp_path / "narrow.txt").write_text(MARKUP * 60)
    recipe = tiny.recipe(model=str(trained.folder), steps=20, optimizer={"lr": 0.01})
    report = parelm.train(
        recipe, {"report.other_text": str(text)}, data=tmp_path / "narrow.txt", out=tmp_path / "run"
    ).report
    assert report["overall"]["bits_per_byte_change"] < 0 < report["overall"]["other_text_change"]
    assert report["originals"][0]["other"]["loss"] == pytest.approx(parelm.evaluate(trained, text).loss)


def test_a_change_is_a_share_until_it_is_tenfold():
    assert [format_change(share) for share in (-0.5, 0.027, 9, 2448216.4)] == [
        "-50.0%",
        "+2.7%",
        "10x",
        "2,448,217x",
    ]
