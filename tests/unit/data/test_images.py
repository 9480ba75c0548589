"""Images in users' files."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageCms

from grpo_trainer.base import pictures
from grpo_trainer.base.pictures import decoded
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.shapes import COLOURS, Shapes
from grpo_trainer.envs.task import load_task, task_has_images
from grpo_trainer.wire.images import Image, image_part
from tests.support.errors import raising
from tests.support.vision import image, picture

CAT, DOG = image(0), image(1)
ASKED = {"type": "text", "text": "What is it?"}
SEEING = {"images": True, "eval_fraction": 0, "reward": "exact"}
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def row(**cells):
    return {"prompt": ASKED["text"], "answer": "a cat"} | cells


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def file_of(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(autouse=True)
def cat(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a cat.png").write_bytes(CAT.content)


@pytest.mark.parametrize(
    ("writer", "cells"),
    [
        ("jsonl", {"image": "pictures/a cat.png"}),
        ("jsonl", {"Images": ["pictures\\a cat.png"]}),
        ("jsonl", {"image": CAT.url}),
        ("jsonl", {"image": base64.encodebytes(CAT.content).decode()}),
        ("jsonl", {"image": "pictures/a cat.png", "prompt": "<image>What is it?"}),
        ("jsonl", {"images": ["pictures/a cat.png"], "prompt": chat({"type": "image"}, ASKED)}),
        ("jsonl", {"prompt": chat(image_part(CAT.url), ASKED)}),
        ("jsonl", {"prompt": chat({"type": "image", "image": "pictures/a cat.png"}, ASKED)}),
        ("jsonl", {"image": CAT.url, "prompt": chat(image_part(CAT.url), ASKED)}),
        ("jsonl", {"image": CAT.url, "images": [CAT.url]}),
        ("pandas.csv", {"image": " pictures/a cat.png"}),
        ("pandas.csv", {"images": ["pictures/a cat.png"]}),
        ("parquet", {"image": CAT.content}),
        ("parquet", {"images": [{"bytes": CAT.content, "path": "elsewhere.png"}]}),
        ("parquet", {"prompt": chat(image_part(CAT.url), ASKED)}),
    ],
)
def test_every_way_of_giving_a_picture_gives_the_same_prompt(saved, writer, cells):
    [problem] = saved([row(**cells)], writer, **SEEING).train
    assert problem.messages == chat(image_part(CAT.url), ASKED)


@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_the_image_feature_of_datasets(tmp_path, form):
    rows = datasets.Dataset.from_list([row(image={"bytes": CAT.content})]).cast_column("image", datasets.Image())
    (rows.to_parquet if form == "parquet" else rows.save_to_disk)(path := str(tmp_path / f"rows.{form}"))
    assert task_has_images(TaskOptions.from_flags(data=path))
    [problem] = load_task(TaskOptions.from_flags(data=path, **SEEING)).train
    assert problem.messages == chat(image_part(CAT.url), ASKED)


def test_markers_place_the_images_in_order(saved):
    [problem] = saved([row(prompt="Is <image> like <image>", images=[CAT.url, DOG.url])], **SEEING).train
    texts = [{"type": "text", "text": each} for each in ("Is ", " like ")]
    assert problem.messages == chat(texts[0], image_part(CAT.url), texts[1], image_part(DOG.url))


def test_a_marker_may_be_in_a_tools_result(saved):
    prompt = [{"role": "user", "content": "Look."}, {"role": "tool", "content": "<image>"}]
    [problem] = saved([row(prompt=prompt, image=CAT.url)], **SEEING).train
    assert [each["content"] for each in problem.messages] == ["Look.", [image_part(CAT.url)]]


def test_a_file_of_the_same_name_in_the_working_folder_is_not_taken(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "pictures")
    with raising("image_missing"):
        saved([row(image="a cat.png")], **SEEING)


def test_images_under_another_name_are_warned_of(saved, warned):
    saved([row(chart={"bytes": CAT.content, "path": None})], "parquet", **SEEING)
    assert "will not see the column 'chart'" in warned()


def test_a_file_may_begin_with_many_rows_of_text(saved):
    first, *_, last = saved([row()] * 200 + [row(image=CAT.url)], **SEEING).train
    assert (first.images, first.columns["image"], last.images) == ([], None, [CAT.url])


def test_a_photo_from_a_script_stays_within_the_limit(monkeypatch):
    photo = Pillow.open(io.BytesIO(content := file_of(picture(0, 200, 200).resize((800, 800)), "JPEG")))
    monkeypatch.setattr(pictures, "MOST_BYTES", 4 * len(content))
    assert np.abs(np.array(decoded(pictures.encoded(photo)), int) - np.array(photo)).mean() < 2


def test_one_question_about_many_pictures_is_split_by_picture(saved):
    task = saved([row(image=image(seed % 20).url) for seed in range(40)], **SEEING | {"eval_fraction": 0.25})
    train, held_out = ({each.images[0] for each in split} for split in (task.train, task.held_out))
    assert train and held_out and not train & held_out and len(train | held_out) == 20


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ({"image": "pictures/a dog.png"}, "image_missing"),
        ({"image": "pictures"}, "image_missing"),
        ({"image": "https://example.invalid/cat.png"}, "image_invalid"),
        ({"prompt": chat(image_part("https://example.invalid/cat.png"), ASKED)}, "image_invalid"),
        ({"image": Image.of(CAT.content[:200]).url}, "image_invalid"),
        ({"image": Image.of(b"%!PS-Adobe-3.0 EPSF-3.0").url}, "image_invalid"),
        ({"image": 7}, "image_invalid"),
        ({"image": None, "prompt": "What is <image>?"}, "image_invalid"),
        ({"image": CAT.url, "prompt": "<image> or <image>?"}, "image_invalid"),
        ({"prompt": chat({"type": "image"}, ASKED)}, "image_invalid"),
        ({"image": Image.of(file_of(Pillow.new("1", (8000, 8000)), "PNG")).url}, "image_too_large"),
        ({"images": [CAT.url] * 65}, "over_limit"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(saved, cells, code):
    with raising(code, naming="line 2"):
        saved([row(image=CAT.url, images=None), row(**cells)], **SEEING)


def test_a_file_over_the_limit_is_refused_unread(saved, tmp_path):
    with open(tmp_path / "huge.png", "wb") as file:
        file.truncate(2**40)
    with raising("image_too_large", naming=f"limit is {pictures.MOST_BYTES >> 20} MiB"):
        saved([row(image="huge.png")], **SEEING)


def test_for_a_model_without_vision_the_column_stays_a_column(saved, warned):
    [problem] = saved([row(image="no such file.png")], eval_fraction=0, reward="exact").train
    assert (problem.prompt, problem.images, problem.columns["image"]) == (ASKED["text"], [], "no such file.png")
    assert "will not see the column 'image'" in warned()


def test_the_data_says_whether_a_run_needs_the_tower(tmp_path):
    def has_images(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return task_has_images(TaskOptions.from_flags(data=str(tmp_path / "rows.jsonl")))

    assert not has_images(row(), row(image=None), row(image="python:3.11"))
    assert has_images(*[row()] * 200, row(image=CAT.url))
    assert has_images(*[row()] * 200, row(prompt=chat(image_part(CAT.url), ASKED)))


def with_palette():
    picture = Pillow.new("P", (8, 8), 1)
    picture.putpalette([*RED, *BLUE])
    return picture


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (file_of(Pillow.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"), WHITE),
        (file_of(Pillow.new("RGBA", (8, 8), (*RED, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (file_of(Pillow.new("LA", (8, 8), (0, 0)), "PNG"), WHITE),
        (file_of(with_palette(), "GIF"), BLUE),
        (file_of(with_palette(), "PNG", transparency=1), WHITE),
        (file_of(Pillow.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
        (file_of(Pillow.new("I;16", (8, 8), 90 * 257), "PNG"), (90, 90, 90)),
        (file_of(Pillow.new("1", (8, 8), 1), "BMP"), WHITE),
        (file_of(Pillow.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
        (file_of(Pillow.new("CMYK", (8, 8), (255, 255, 0, 0)), "TIFF"), BLUE),
        (file_of(Pillow.new("RGB", (8, 8), RED), "PNG", icc_profile=b"damaged"), RED),
    ],
    ids=lambda each: str(each if isinstance(each, tuple) else Pillow.open(io.BytesIO(each)).mode),
)
def test_a_file_has_the_colours_that_a_viewer_shows(content, shown):
    assert (picture := decoded(content)).mode == "RGB"
    assert picture.getpixel((4, 4)) == pytest.approx(shown, abs=2)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    content = file_of(Pillow.new("RGB", (8, 8), RED), "PNG", icc_profile=swapped)
    assert decoded(content).getpixel((4, 4)) == pytest.approx(BLUE, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_as_its_exif_says(kind, orientation, turns):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Pillow.Exif()
    stored[:16, :16], exif[0x0112] = 255, orientation
    content = file_of(Pillow.fromarray(stored), kind, exif=exif)
    from_a_script = pictures.encoded(Pillow.open(io.BytesIO(content)))
    for each in (content, from_a_script):
        assert np.array_equal(np.array(decoded(each)) > 128, np.rot90(stored, turns) > 128)


def test_the_shapes_have_the_count_that_is_asked_for_and_none_is_held_out_twice():
    shapes = Shapes()
    for problem in shapes.eval_problems()[:20]:
        [colour] = [each for each in COLOURS if each in problem.prompt]
        wanted = np.array(Pillow.new("RGB", (1, 1), colour))
        is_wanted = (np.array(decoded(Image.parse(problem.images[0]).content)) == wanted).all(-1)
        assert is_wanted.reshape(4, 96, 4, 96).any((1, 3)).sum() == int(problem.answer)
    assert not {each.images[0] for each in shapes.eval_problems()} & {
        x.images[0] for x in shapes.train_problems()[:200]
    }
