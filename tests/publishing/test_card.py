"""The card keeps its source's text, and what was edited on the Hub."""

import re
import shutil
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import moeconv
from moeconv import MoeconvError
from moeconv.publishing.card import inherited_card
from moeconv.publishing.card_edits import keep_edits
from moeconv.publishing.card_file import MAX_CARD_BYTES, Card, parse_card

REPO = "owner/quantized"


def hub_card(hub):
    return hub.files(REPO)["README.md"].decode()


def edit(hub, old, new):
    assert old in hub_card(hub)
    hub.commit(REPO, hub.files(REPO) | {"README.md": hub_card(hub).replace(old, new, 1).encode()})


def metadata(card):
    return yaml.safe_load(card.split("---\n")[1])


def test_edits_on_the_hub_outlast_later_pushes(hub, folder, converted):
    moeconv.push(folder, REPO, base_model="owner/tiny")
    edit(hub, "<!-- moeconv card -->", "My preface.\n<!-- moeconv card -->")
    edit(hub, "Its own words.", "Its own words, and mine.")
    edit(hub, "license: mit", "# Ask the lawyers.\nlicense: other\nlanguage: [no]")
    edit(hub, "- moe\n", "- mine\n")
    hub.commit(REPO, hub.files(REPO) | {"README.md": hub_card(hub).replace("\n", "\r\n").encode()})
    first = moeconv.push(folder, REPO, base_model="owner/tiny").card
    assert first == hub_card(hub) == moeconv.push(folder, REPO, base_model="owner/tiny").card
    assert metadata(first)["tags"] == ["mine", "moeconv", "mxfp8"]

    for path in converted("nvfp4").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    card = moeconv.push(folder, REPO, base_model="owner/newer").card
    for words in ("My preface.", "and mine.", "# Ask the lawyers.", "license: other", "language: [no]"):
        assert card.count(words) == 1
    assert metadata(card)["base_model"] == "owner/newer" and "mxfp8" not in card


def test_a_change_in_the_folder_replaces_what_was_not_edited(hub, folder):
    moeconv.push(folder, REPO)
    edit(hub, "<!-- moeconv card -->", "My preface.\n<!-- moeconv card -->")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nNew words.")
    card = moeconv.push(folder, REPO).card
    assert metadata(card) == {"license": "apache-2.0", "tags": ["moeconv", "mxfp8"]}
    assert "New words." in card and "My preface." in card and "Its own words." not in card


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("## Checks", "## Checks\nMy remark.", "moeconv's own section"),
        ("<!-- end of moeconv card -->", "", "moeconv's own section"),
        ("Its own words.", "My words.", "the text below"),
        ("license: mit", "license: other", "the metadata's license"),
        ("license: mit", "license: &a mit\nagain: *a", "the metadata, which"),
    ],
)
def test_an_edit_that_cannot_be_kept_is_refused(hub, folder, old, new, part):
    moeconv.push(folder, REPO)
    edit(hub, "<!-- moeconv card -->", "My preface.\n<!-- moeconv card -->")
    edit(hub, old, new)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nNew words.")
    commits = len(hub.commits)
    with pytest.raises(MoeconvError, match=f"cannot keep {part}.*--force"):
        moeconv.push(folder, REPO)
    assert len(hub.commits) == commits
    card = moeconv.push(folder, REPO, force=True).card
    assert "My preface." in card and "New words." in card and metadata(card)["license"] == "apache-2.0"
    assert moeconv.push(folder, REPO).card == card


def test_a_card_written_by_hand_is_kept(hub, folder):
    hub.commit(REPO, {"README.md": b"---\nlicense: 'mit'\ntags: mine\npipeline_tag: text-generation\n---\nBy hand."})
    card = moeconv.push(folder, REPO).card
    assert card == moeconv.push(folder, REPO).card and "By hand." in card and "Its own words." in card
    assert metadata(card) == {
        "license": "mit",
        "pipeline_tag": "text-generation",
        "tags": ["mine", "moe", "moeconv", "mxfp8"],
    }


@pytest.mark.parametrize("route", ["put", "commit"])
def test_an_edit_made_during_the_upload_is_kept(hub, folder, route):
    hub.commit(REPO, {"README.md": b"By hand."})
    hub.before[route] = lambda: edit(hub, "By hand.", "Just now.")
    assert "Just now." in moeconv.push(folder, REPO).card and "Just now." in hub_card(hub)


def test_a_card_without_checksums_is_compared_with_the_history(hub, folder):
    old = re.sub(r"<!-- moeconv checksums.*\n", "", moeconv.push(folder, REPO, dry_run=True).card)
    old = old.replace("## Checks", "## Checks, as the first release wrote them")
    hub.commit(REPO, {"README.md": old.encode()}, title="Upload mxfp8 weights with moeconv")
    edit(hub, "## Serve", "## Serve it")
    with pytest.raises(MoeconvError, match="moeconv's own section"):
        moeconv.push(folder, REPO)
    edit(hub, "## Serve it", "## Serve")
    edit(hub, "Its own words.", "My words.")
    card = moeconv.push(folder, REPO).card
    assert "My words." in card and "first release" not in card


def test_a_long_card_is_kept_whole_or_refused(hub, folder):
    text = "é " * 2**19 + "The licence."
    (folder / "README.md").write_text(text)
    assert text in moeconv.push(folder, REPO).card and text in hub_card(hub)
    (folder / "README.md").write_bytes(b"x" * (MAX_CARD_BYTES + 1))
    with pytest.raises(MoeconvError, match=r"README\.md is over 10,485,760 bytes"):
        moeconv.push(folder, REPO)


def test_a_card_in_another_letter_case_or_encoding(hub, folder):
    (folder / "README.md").rename(folder / "Readme.md")
    done = moeconv.push(folder, REPO)
    assert "Its own words." in done.card and "Readme.md" not in done.files
    (folder / "Readme.md").write_bytes("café".encode("latin-1"))
    with pytest.raises(MoeconvError, match=r"Readme\.md is not UTF-8"):
        moeconv.push(folder, REPO)


@pytest.mark.parametrize(
    "front",
    ["a: !!bool x", "a: !!timestamp x", "a: !!int ''", "a: 2020-13-45", "a: [", "just words", "a: " + "[" * 600],
    ids=lambda front: front[:20],
)
def test_metadata_that_does_not_parse_stays_as_text(hub, folder, front):
    (folder / "README.md").write_text(f"---\n{front}\n---\nIts own words.")
    card = moeconv.push(folder, REPO, dry_run=True).card
    assert f"{front}\n---\nIts own words." in card and metadata(card) == {"tags": ["moeconv", "mxfp8"]}


PIECES = ["---\n", "\n", "\r\n", "  ", "a: ", "tags: ", "- ", "b", "# c", "|+\n", "!!bool ", "[", "]", "'", "é", "1.10"]
PIECES += ["a: 1\n", "tags: [x, 2]\n", "b: |+\n  c\n\n", "<!-- moeconv card -->", "<!-- end of moeconv card -->"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(texts, texts)
def test_a_published_card_reads_back_as_unedited(front, text):
    source = parse_card(f"---\n{front}\n---\n{text}".encode(), "the card")
    generated = replace(inherited_card(source, "owner/tiny", ["nvfp4"]), section="# Ours")
    published = keep_edits(generated, Card()).card
    read_back = parse_card(published.text().encode(), "the card")
    assert read_back == published
    other = replace(inherited_card(Card(), None, ["mxfp8"]), section="# Other")
    assert keep_edits(other, read_back) == keep_edits(other, Card())


def test_the_card_names_a_declared_kv_cache_and_its_flag(hub, converted, tmp_path):
    folder = shutil.copytree(converted("mxfp8", dialect="native", kv_cache="fp8"), tmp_path / "model")
    (folder / "moeconv-report.json").unlink()  # as if another tool had made it
    card = moeconv.push(folder, REPO, base_model="owner/tiny").card
    assert "Its KV cache is declared as fp8, with no measured scales" in card
    assert f"vllm serve {REPO} --kv-cache-dtype fp8" in card
