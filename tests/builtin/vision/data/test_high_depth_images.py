"""Images of more than 8 bits keep their contrast, on one scale for the whole folder."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from image_kit import everything, pipeline
from PIL import Image, TiffImagePlugin

import pipetrain
from pipetrain import Batch, InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.shared.image_decoding import decode
from pipetrain.builtin.shared.image_files import DamagedImage
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.vision.data import folder

SIDE = 16


def noise(low, high, dtype, count=4, seed=0):
    return np.random.default_rng(seed).uniform(low, high, (count, SIDE, SIDE)).astype(dtype)


def saved(root, images, suffix=".tif", kind="a"):
    (root / kind).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(root / kind / f"{number}{suffix}")
    return root


def opened(root, **options):
    return folder(root=root, size=SIDE, grayscale=True, cache=root.parent / "cache", **options)


def pixels(data):
    return everything(data.train)[0][:, 0].numpy()


def png_of_16_bits(levels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        checksum = zlib.crc32(kind + content)
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)

    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def tiff(levels, photometric=1, planar=1):
    """Big-endian and compressed, as Pillow does not write them. Channels are last."""
    height, width, channels = levels.shape
    strips = np.moveaxis(levels, 2, 0) if planar == 2 else levels[None]
    strips = [
        zlib.compress(strip.astype(levels.dtype.newbyteorder(">")).tobytes()) for strip in strips
    ]
    sizes, kind = list(map(len, strips)), "uif".index(levels.dtype.kind) + 1
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"MM")
    tags.update({256: width, 257: height, 258: (8 * levels.itemsize,) * channels, 259: 8})
    tags.update({262: photometric, 277: channels, 278: height, 284: planar, 339: kind})
    tags[279], tags[273] = sizes, np.cumsum([0, *sizes[:-1]]).tolist()
    file = io.BytesIO()
    tags.save(file)
    return file.getvalue() + b"".join(strips)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        (0, 1024, "uint16", ".png"),
        (0, 4096, "uint16", ".tif"),
        (0, 4096, ">u2", ".tif"),
        (0, 4096, "uint16", ".pgm"),
        (-1024, 3000, "int32", ".tif"),
        (280, 320, "float32", ".tif"),
        (0, 1.02, "float32", ".tif"),
        (-1e-6, 1e-6, "float32", ".tif"),
    ],
)
def test_every_level_is_kept_in_training_and_in_new_files(tmp_path, low, high, dtype, suffix):
    images = noise(low, high, dtype)
    images[0] = images[0] / 4 + low * 3 / 4  # A darker image must stay darker.
    root = saved(tmp_path / "photos", images, suffix)
    expected = (images.astype(float) - images.min()) / (float(images.max()) - images.min())
    for _ in ("decoded", "cached"):
        data = opened(root)
        np.testing.assert_allclose(pixels(data), expected, atol=1e-6)
    reloaded = ImagePreprocess()
    reloaded.load_state_dict(data.preprocess.state_dict())
    ((_, new, problems, _),) = reloaded.read(root / "a" / f"0{suffix}")
    assert not any(problems)
    assert new.equal(everything(data.train)[0][:1])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_colour_keeps_its_low_bytes(channels):
    levels = np.random.default_rng(0).integers(4096, size=(5, 7, channels))
    if channels != 3:
        levels[:, :, -1] = 65535
    expected = levels[:, :, [0, 0, 0] if channels == 2 else [0, 1, 2]]
    assert decode(png_of_16_bits(levels), (3, 5, 7), True).pixels.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "float32"])
def test_big_endian_and_signed_tiffs_keep_their_values(dtype):
    levels = noise(0 if dtype == "uint16" else -100, 100, dtype)[0, :, :, None]
    assert decode(tiff(levels), (1, SIDE, SIDE), True).pixels.tolist() == levels.tolist()


def test_an_x_ray_stored_with_zero_for_white_is_not_a_negative():
    levels, file = noise(0, 65536, "uint16")[0], io.BytesIO()
    Image.fromarray(65535 - levels).save(file, "TIFF", tiffinfo={262: 0})
    assert (
        decode(file.getvalue(), (1, SIDE, SIDE), True).pixels[:, :, 0].tolist() == levels.tolist()
    )


def test_colour_in_separate_planes_is_read_as_bytes_unless_that_would_leave_it_dark():
    levels = noise(0, 65536, "uint16", count=3).transpose(1, 2, 0)
    image = decode(tiff(levels, photometric=2, planar=2), (3, SIDE, SIDE), True)
    assert image.pixels.tolist() == (levels // 256).tolist()
    with pytest.raises(DamagedImage, match="separate planes"):
        decode(tiff(levels // 16, photometric=2, planar=2), (3, SIDE, SIDE), True)


def test_the_statistics_of_floats_are_exact_whatever_the_batch_size():
    images = torch.rand(20, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    batched, unbatched = ImagePreprocess((3, 4, 4)), ImagePreprocess((3, 4, 4))
    batched.fit(Batch(chunk, None, len(chunk)) for chunk in images.split(7))
    unbatched.fit([Batch(images, None, 20)])
    assert batched.state_dict() == unbatched.state_dict()
    assert batched.mean == pytest.approx(images.double().numpy().mean((0, 2, 3)))
    assert batched.std == pytest.approx(images.double().numpy().std((0, 2, 3)))


def test_a_12_bit_image_is_as_bright_as_its_8_bit_equivalent(tmp_path):
    root = saved(tmp_path / "photos", [np.full((SIDE, SIDE), 204, np.uint8)], ".png")
    saved(root, [np.full((SIDE, SIDE), 3276, np.uint16)], kind="b")
    assert pixels(opened(root)) == pytest.approx(0.8)


def test_one_16_bit_photo_leaves_a_folder_of_bytes_as_bytes(tmp_path):
    images = noise(0, 256, "uint8")
    root = saved(tmp_path / "photos", [*images[:3], images[3].astype("uint16") * 257], ".png")
    assert pixels(opened(root)).tolist() == images.tolist()


def test_missing_pixels_and_a_stretched_scale_are_noted_and_levels_can_be_stated(tmp_path):
    images = noise(10, 20, "float32")
    images[0, 0, :2] = np.nan, -9999
    root = saved(tmp_path / "photos", images)
    notes = " ".join(opened(root).after_split(range(4)))
    assert "1 image(s) have pixels with no value" in notes
    assert "set levels = [black, white]" in notes
    expected = np.nan_to_num((images - 10) / 10).clip(0, 1)
    np.testing.assert_allclose(pixels(opened(root, levels=(10, 20))), expected, atol=1e-6)
    with pytest.raises(InputError, match="lower level first"):
        opened(root, levels=(20, 10))


@pytest.mark.parametrize(
    ("trained", "new", "problem"),
    [
        ((0, 4096, "uint16"), (0, 256, "uint8"), "it has 8 bits"),
        ((0, 4096, "uint16"), (0, 65536, "uint16"), "integer levels from"),
        ((0, 4096, "uint16"), (0, 1, "float32"), "float levels from"),
        ((0, 256, "uint8"), (0, 4096, "uint16"), "trained on 8-bit images"),
        ((0, 256, "uint8"), (280, 320, "float32"), "trained on 8-bit images"),
    ],
)
def test_a_new_image_on_another_scale_gets_a_reason(tmp_path, trained, new, problem):
    preprocess = opened(saved(tmp_path / "photos", noise(*trained))).preprocess
    images = [noise(*trained, seed=1)[0], noise(*new)[0]]
    ((_, _, problems, _),) = preprocess.read(saved(tmp_path / "new", images))
    assert problems[0] is None
    assert problem in problems[1]


def test_a_run_of_reading_version_1_still_gets_uint8(tmp_path):
    images = noise(0, 4096, "uint16")
    root = saved(tmp_path / "photos", images)
    opened(root)  # Its cache must not serve the older reading.
    with reading_as({}):
        data = opened(root)
        ((_, new, problems, _),) = data.preprocess.read(root)
        assert not any(problems)
    assert pixels(data).tolist() == new[:, 0].tolist() == (images / 257).round().tolist()


def test_temperatures_are_told_apart_and_a_hotter_image_does_not_move_the_scale(tmp_path):
    root = saved(tmp_path / "photos", noise(275, 285, "float32", 8), kind="cold")
    saved(root, noise(305, 315, "float32", 8), kind="warm")
    tables = {"run": {"length": "20 steps"}, "split": {"valid": 4}}
    tables["optimizer"] = {"use": "adam", "lr": 0.01}
    run = pipetrain.train(pipeline(root, **tables), out=tmp_path / "run")
    assert run.summary["valid"]["accuracy"].iloc[-1] == 1

    before = opened(root)
    saved(root, noise(400, 410, "float32", 1), kind="white-hot")
    after = opened(root)
    after.preprocess.load_state_dict(before.preprocess.state_dict())
    np.testing.assert_array_equal(pixels(after)[:16], pixels(before))


def test_a_held_out_image_does_not_set_the_levels(tmp_path):
    root = saved(tmp_path / "photos", noise(100, 200, "uint16", count=6))
    saved(root, noise(100, 200, "uint16", count=6, seed=1), kind="b")

    def train(name):
        tables = pipeline(root, size=SIDE, split={"valid": 0.5, "shuffle": False})
        return pipetrain.train(tables, out=tmp_path / name, quiet=True)

    before = train("before")
    Image.fromarray(noise(0, 60_000, "uint16")[0]).save(root / "b" / "5.tif")
    after = train("after")
    assert list(after.train["loss"]) == list(before.train["loss"])
    assert list(after.valid["loss"]) != list(before.valid["loss"])
