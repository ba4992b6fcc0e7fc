"""Images read as a viewer shows them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import controller
from controller.data import from_image_folder, pipelines
from controller.data.readers import image_folder

PIXELS = np.random.RandomState(0).randint(0, 256, (6, 10, 3), np.uint8)
GREY, IS_INK = PIXELS[..., :1].repeat(3, -1), PIXELS[..., 0] > 127
INK_ON_WHITE = np.where(IS_INK[..., None], 0, 255).repeat(3, -1)


def read_back(name, image, **options):
    Path("data/class").mkdir(parents=True)
    image.save(f"data/class/{name}", **options)
    images, _ = next(
        iter(pipelines.one_pass(controller.data.from_image_folder("data", (6, 10)), 1))
    )
    return np.rint(images[0].numpy() * 255)


def ink(mode):
    alpha = IS_INK[..., None] * np.uint8(255)
    return Image.fromarray(np.dstack([PIXELS * 0, alpha])).convert(mode)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, np.fliplr(PIXELS)),
        (3, np.rot90(PIXELS, 2)),
        (6, np.rot90(PIXELS)),
        (8, np.rot90(PIXELS, 3)),
    ],
)
def test_exif_orientation(name, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (read_back(name, Image.fromarray(stored), exif=exif, lossless=True) == PIXELS).all()


CASES = {
    "palette.bmp": (Image.fromarray(PIXELS).quantize(60, Image.Quantize.MAXCOVERAGE), {}, PIXELS),
    "one_bit.bmp": (Image.fromarray(~IS_INK), {}, INK_ON_WHITE),
    "scan.tif": (Image.fromarray(PIXELS), {"compression": "tiff_lzw"}, PIXELS),
    "sixteen.png": (Image.fromarray(GREY[..., 0] * np.uint16(257)), {}, GREY),
    "sixteen.tiff": (Image.fromarray(GREY[..., 0] * np.uint16(257)), {}, GREY),
    "ink.png": (ink("RGBA"), {}, INK_ON_WHITE),
    "grey_ink.png": (ink("LA"), {}, INK_ON_WHITE),
    "ink.gif": (ink("RGBA"), {}, INK_ON_WHITE),
    "ink.webp": (ink("RGBA"), {"lossless": True}, INK_ON_WHITE),
    "frames.webp": (
        Image.fromarray(PIXELS),
        {"lossless": True, "save_all": True, "append_images": [Image.fromarray(GREY)]},
        PIXELS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_formats(name):
    image, options, expected = CASES[name]
    np.testing.assert_array_equal(read_back(name, image, **options), expected)


def test_a_loop_of_links_multiplies_nothing():
    read_back("a.png", Image.fromarray(PIXELS))
    Path("data/class/again").symlink_to(".")
    Path("data/class/up").symlink_to("..")
    Path("data/other").mkdir()
    Image.fromarray(GREY).save("data/other/b.png")
    assert controller.data.from_image_folder("data", 4).labels.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_bad_exif_and_long_text_are_passed_over(name):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * (2 << 20), zip=True)
    options = {"exif": b"Exif\0\0junk and more junk", "pnginfo": text, "lossless": True}
    assert (read_back(name, Image.fromarray(PIXELS), **options) == PIXELS).all()


def test_pixels_of_no_known_range_are_refused():
    Path("data/class").mkdir(parents=True)
    Image.fromarray(np.float32(GREY[..., 0])).save("data/class/a.tiff")
    with pytest.raises(controller.ConfigError, match=r"a\.tiff: .*32 bits"):
        pipelines.read_batch_of_pass(controller.data.from_image_folder("data", 4), 1, 0)


def test_a_batch_of_mixed_sizes_holds_each_image_in_its_place(tmp_path):
    (tmp_path / "images/a").mkdir(parents=True)
    sides = [8, 8, 900, 900, 900, 8, 16, 16, 1300]
    for number, side in enumerate(sides):
        Image.new("RGB", (side, side), (number * 20, 0, 9)).save(
            tmp_path / f"images/a/{number}.png"
        )
    source = controller.data.from_image_folder(tmp_path / "images", 4)
    [(batch, _)] = pipelines.one_pass(source, len(sides))
    expected = [[number * 20, 0, 9] for number in range(len(sides))]
    np.testing.assert_allclose(batch[:, 1, 2] * 255, expected, atol=0.05)


def test_a_batch_of_a_mix_may_have_nothing_from_one_folder(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / name / "a").mkdir(parents=True)
        Image.new("RGB", (8, 8), name).save(tmp_path / name / "a/1.png")
    parts = [controller.data.from_image_folder(tmp_path / name, 4) for name in ("red", "blue")]
    batches = pipelines.one_pass(controller.data.mix(parts), 1)
    colours = [images[0, 0, 0] for images, _ in batches]
    np.testing.assert_allclose(colours, [[1, 0, 0], [0, 0, 1]], atol=1e-6)


def test_a_tiff_whose_offset_is_a_fraction_is_named(tmp_path):
    (path := tmp_path / "images/a/bad.tiff").parent.mkdir(parents=True)
    Image.fromarray(PIXELS).save(path)
    as_long, as_float = b"\x11\x01\x04\x00", b"\x11\x01\x0b\x00"  # The StripOffsets tag.
    path.write_bytes(path.read_bytes().replace(as_long, as_float, 1))
    source = controller.data.from_image_folder(tmp_path / "images", 4)
    with pytest.raises(controller.ConfigError, match=r"bad\.tiff: 'float' object"):
        pipelines.read_batch_of_pass(source, 1, 0)


def test_a_folder_is_decoded_once_if_it_fits_and_gives_the_same_pixels(monkeypatch):
    Path("images/a").mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(3, 9, 7, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/a/{number}.png")

    def read(source):
        return pipelines.read_batch_of_pass(source, 3, 0)[0].numpy()

    kept = from_image_folder("images", 4)
    monkeypatch.setattr(image_folder, "_MAX_BYTES_KEPT", 3 * 4 * 4 * 3 * 4 - 1)
    too_large = from_image_folder("images", 4)
    np.testing.assert_array_equal(first := read(kept), read(too_large))
    Image.new("RGB", (7, 9)).save("images/a/0.png")
    np.testing.assert_array_equal(read(kept), first)
    assert not read(too_large)[0].any()
