import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from pipetrain import Batch, InputError
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess


def fitted(images, batch_size, **stated):
    preprocess = ImagePreprocess(images.shape[1:], **stated)
    preprocess.fit(Batch(chunk, None, len(chunk)) for chunk in images.split(batch_size))
    return preprocess


@pytest.fixture
def images():
    torch.manual_seed(0)
    return (torch.rand(50, 3, 4, 4) * torch.tensor([60, 150, 255]).view(3, 1, 1)).byte()


def test_statistics_are_each_channels_whatever_the_batch_size(images):
    preprocess, scaled = fitted(images, 7), images.numpy() / 255
    assert preprocess.mean == pytest.approx(scaled.mean((0, 2, 3)))
    assert preprocess.std == pytest.approx(scaled.std((0, 2, 3)))
    assert preprocess.state_dict() == fitted(images, 50).state_dict()


def test_a_stated_mean_is_kept_and_a_flat_channel_is_not_divided_by_zero(images):
    preprocess = fitted(images * 0, 7, mean=[0.5] * 3)
    assert (preprocess.mean, preprocess.std) == ([0.5] * 3, [1.0] * 3)


def test_a_reloaded_preprocess_normalises_as_torchvision_does(images):
    original, preprocess, file = fitted(images, 7), ImagePreprocess(), io.BytesIO()
    torch.save(original.state_dict(), file)
    preprocess.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    scaled = images / 255
    expected = transforms.Normalize(original.mean, original.std)(scaled)
    assert preprocess(Batch(images, None, 50)).input.equal(expected)
    assert preprocess(Batch(scaled, None, 50)).input.equal(expected)
    assert scaled.equal(images / 255)


@pytest.mark.parametrize("channels", [1, 3])
def test_images_of_any_mode_and_size_are_fitted_and_strays_skipped(tmp_path, channels):
    grey = Image.new("RGB", (30, 11), (100, 100, 100))
    (tmp_path / ".hidden").mkdir()
    grey.save(tmp_path / ".hidden" / "no.png")
    (tmp_path / "._no.png").write_text("a resource fork")
    (tmp_path / "Thumbs.db").write_text("not an image")
    for mode in ("L", "RGBA", "CMYK"):
        grey.convert(mode).save(tmp_path / f"{mode}.TIFF")
    grey.quantize().save(tmp_path / "palette.png")
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    ((names, batch, problems, _),) = ImagePreprocess((channels, 4, 6)).read(tmp_path)
    assert not any(problems)
    assert names == ["CMYK.TIFF", "L.TIFF", "RGBA.TIFF", "deep.png", "palette.png"]
    assert batch.equal(torch.full((5, channels, 4, 6), 100, dtype=torch.uint8))


def test_images_in_another_format_are_not_left_out_in_silence(tmp_path, capsys):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    for name in ("b.HEIC", "._b.HEIC", "notes.txt"):
        (tmp_path / name).touch()
    ((names, *_),) = ImagePreprocess((1, 2, 2)).read(tmp_path)
    assert names == ["a.png"]
    assert "Left out 1 image(s) in a format that is not read (.heic)" in capsys.readouterr().err


def test_exif_rotation_is_applied(tmp_path):
    upright, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "photo.png", exif=exif)
    ((names, batch, problems, _),) = ImagePreprocess((1, 2, 3)).read(tmp_path / "photo.png")
    assert not any(problems)
    assert (names, batch[0, 0].tolist()) == (["photo.png"], upright.tolist())


def test_a_damaged_image_and_an_empty_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        list(ImagePreprocess((1, 2, 3)).read(tmp_path))
    (tmp_path / "torn.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"torn\.png cannot be read"):
        list(ImagePreprocess((1, 2, 3)).read(tmp_path))


def test_among_other_images_a_damaged_one_costs_only_its_own_row(tmp_path):
    Image.new("L", (2, 2), 7).save(tmp_path / "good.png")
    (tmp_path / "torn.png").touch()
    ((names, batch, problems, _),) = ImagePreprocess((1, 2, 2)).read(tmp_path)
    assert (names, batch[0].unique().tolist()) == (["good.png", "torn.png"], [7])
    assert problems == [None, "it is not a readable image: it is empty"]
