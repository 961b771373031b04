"""Every way of giving an image reads as the same row, and no row becomes text without its picture."""

import base64
import io
import json
import struct
import sys
import zlib

import datasets
import pytest
from PIL import Image as Pillow
from PIL import ImageFile

from draftsmith import DraftsmithError
from draftsmith.data.images.image import NO_FILES, Image
from draftsmith.data.rows import PARTS, images_in
from draftsmith.data.source import reader_of
from tests import tiny
from tests.images.models import data_url, picture, png

FILE, URL = png(picture()), data_url(picture())
ENCODED, TEXT = base64.b64encode(FILE).decode(), {"type": "text", "text": "What is it?"}


def asked(*content, **columns):
    return {"messages": [{"role": "user", "content": list(content)}], **columns}


def read(folder, *rows, keys=""):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    (folder / "pictures" / "a b.png").write_bytes(FILE)
    reader = reader_of(tiny.write_rows(folder / "rows.jsonl", rows) + keys)
    return list(reader), reader.skipped


@pytest.mark.parametrize(
    "row",
    [
        asked({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, TEXT),
        asked({"type": "input_image", "image_url": URL}, TEXT),
        asked({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}, TEXT),
        asked({"inline_data": {"mime_type": "image/png", "data": ENCODED}}, {"text": "What is it?"}),
        asked({"type": "image", "path": "pictures/a b.png"}, TEXT),
        asked({"type": "image"}, TEXT, images=["pictures/a b.png"]),
        {"messages": [{"role": "user", "content": "What is it?", "images": [ENCODED]}]},
        {"image": "pictures/a b.png", "conversations": [{"from": "human", "value": "<image>\nWhat is it?"}]},
        {"images": [URL], "messages": [{"role": "user", "content": "<image>What is it?"}]},
        {"image": ENCODED, "images": [], "question": "What is it?"},
        {"image_1": URL, "image_2": None, "question": "<image 1>What is it?"},
        asked({"image": {"format": "png", "source": {"bytes": ENCODED}}}, {"text": "What is it?"}),
        asked({"type": "image", "url": URL}, TEXT, images=[URL]),
        {"request": {"model": "m", "prompt": "What is it?", "images": [ENCODED]}},
        {"image": "gateway:1.2", "request": asked({"type": "image_url", "image_url": URL}, TEXT, model="m")},
    ],
)
def test_every_form_is_the_same_row_and_can_be_read_back(row, tmp_path):
    ((found,), _) = read(tmp_path, row)
    assert found.messages == ({"role": "user", "content": "What is it?", PARTS: (Image(FILE), "What is it?")},)
    assert read(tmp_path / "elsewhere", found.to_json())[0][0].messages == found.messages


def test_the_image_feature_is_read_from_memory_parquet_and_a_saved_dataset(tmp_path):
    columns = {"images": [[{"bytes": FILE, "path": "gone.png"}] * 2], "prompt": ["<image 1> or <image 2>?"]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in dataset, tmp_path / "rows.parquet", tmp_path / "saved":
        assert next(iter(reader_of(source))).messages[0][PARTS] == (Image(FILE), " or ", Image(FILE), "?")


def test_a_screenshot_in_a_tool_s_result_is_kept(tmp_path):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {"data": ENCODED}}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    ((row,), _) = read(tmp_path, {"messages": [{"role": "user", "content": "Go"}, call, *asked(result)["messages"]]})
    assert row.messages[-1]["role"] == "tool" and images_in(row.messages) == [Image(FILE)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": "https://example.invalid/a.png", "prompt": "?"}, "remote URL"),
        ({"image": "absent.png", "prompt": "?"}, "missing image file"),
        ({"image": "rows.jsonl", "prompt": "?"}, "corrupt"),
        ({"image": URL[: len(URL) // 2], "prompt": "?"}, "corrupt"),
        ({"image": URL, "prompt": "<image> or <image>?"}, "do not match"),
        ({"image": URL, "text": "A caption"}, "without a conversation"),
        ({"image": None, "prompt": "<image>?"}, "without its image"),
        (asked({"file_data": {"mime_type": "image/png", "file_uri": "gs://a/b"}}), "remote URL"),
        (asked({"type": "image_url", "image_url": "../outside.png"}, model="m"), "missing image file"),
        ({"video": "a.mp4", "prompt": "?"}, "not text"),
        (asked({"type": "input_audio", "input_audio": {}}, {"type": "image", "url": URL}), "not text"),
        (asked({"type": "image"}, TEXT), "without its image"),
        ({"request": asked({"type": "image_url", "image_url": "../outside.png"}, model="m")}, "missing image file"),
    ],
)
def test_a_row_that_lacks_its_picture_is_skipped_and_counted(row, reason, tmp_path):
    (tmp_path / "outside.png").write_bytes(FILE)
    rows, skipped = read(tmp_path / "data", {"prompt": "Hello"}, row)
    assert len(rows) == skipped.total() == 1 and reason in next(iter(skipped))


def test_placeholders_keep_their_numbers_and_text_rows_stay_text(tmp_path):
    rows = [{"images": [URL, data_url(picture(1))], "prompt": "<image 2> or <image 1>"}, {"prompt": "An SVG <image>"}]
    (numbered, *others), _ = read(tmp_path, *rows, {"prompt": "News", "image_url": "https://example.invalid/a.png"})
    assert images_in(numbered.messages) == [Image(png(picture(1))), Image(FILE)]
    assert [row.messages[0]["content"] for row in others] == ["An SVG <image>", "News"]


def test_a_column_can_be_left_unread(tmp_path):
    ((row,), _) = read(tmp_path, {"image": "absent.png", "prompt": "Hello"}, keys=",images=")
    assert row.to_json() == {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize("side", [8000, 60_000])
def test_a_huge_image_is_refused_before_it_is_decoded(side, tmp_path, monkeypatch):
    header = b"IHDR" + struct.pack(">II", side, side) + FILE[24:29]
    huge = FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    _, skipped = read(tmp_path, {"prompt": "Hello"}, {"image": base64.b64encode(huge).decode(), "prompt": "?"})
    assert "more than 50,000,000 pixels" in next(iter(skipped))


def test_the_picture_is_part_of_a_prompt_s_identity(tmp_path):
    rows, _ = read(
        tmp_path, *({"image": data_url(picture(seed)), "prompt": "?"} for seed in (1, 2, 1)), {"prompt": "?"}
    )
    assert [rows[0].content_key() == row.content_key() for row in rows] == [True, False, True, False]


def test_pixels_are_upright_and_on_white():
    image = Pillow.new("RGBA", (4, 2), (0, 0, 0, 0))
    (exif := image.getexif())[0x0112] = 6  # turned by a quarter
    image.save(saved := io.BytesIO(), "PNG", exif=exif)
    pixels = Image.read(saved.getvalue(), NO_FILES).pixels()
    assert (pixels.size, pixels.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


def test_without_pillow_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(DraftsmithError, match=r"draftsmith\[images\]"):
        read(tmp_path, {"image": URL, "prompt": "?"})


def test_inspect_shows_what_images_cost(seeing, run, tmp_path):
    rows = [{"image": data_url(picture(size=size)), "prompt": "?"} for size in ((16, 16), (32, 32))]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "Hello"}])
    status, shown, _ = run("inspect", file, "--target", seeing("qwen3_vl"))
    assert status == 0 and "2 in 2 rows" in shown and "4 to 16 for each, and 10 on average" in shown
    assert json.loads(run("inspect", file, "--jsonl")[1].splitlines()[0])["messages"][0]["content"][0]["image_url"]
