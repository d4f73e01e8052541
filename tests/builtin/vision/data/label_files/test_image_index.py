"""Finding the photo that a name means, among many that share its file name."""

import pytest

from pipetrain.vision import ImageIndex

SCANS = ImageIndex.of([f"site{number % 2}/p{number}/scan.png" for number in range(50)])


@pytest.mark.parametrize(
    "name",
    ["p7/scan.png", "C:\\data\\site1\\p7\\scan.png", "SITE1/P7/Scan.PNG", "p7/scan.jpg", "p7/scan"],
)
def test_files_with_one_name_are_told_apart_by_their_folders(name):
    assert SCANS.find(name) == "site1/p7/scan.png"


@pytest.mark.parametrize(("name", "cause"), [("scan", "could be any"), ("7/scan", "there is no")])
def test_a_name_that_fits_several_or_none_is_refused(name, cause):
    with pytest.raises(LookupError, match=cause):
        SCANS.find(name)


def test_repeated_lookups_call_prefer_once_for_each_file():
    asked = []

    def prefer(file):
        asked.append(file)
        return "p49" in file

    assert {SCANS.find("scan.png", prefer) for _ in range(50)} == {"site1/p49/scan.png"}
    assert len(asked) == 50


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-a_b.jpg",
        "/data/local-files/?d=old%5Cphotos%5Ca%20b.jpg",
        "https://example.org/set/a%20b.jpg?signature=1",
    ],
)
def test_label_studios_urls_lead_to_the_photo(url):
    assert ImageIndex.of(["photos/a b.jpg", "photos/b.jpg"]).find_url(url) == "photos/a b.jpg"


@pytest.mark.parametrize("stem", ["a_b", "0a1b2c3d-A_B", "99ffee00__0a1b2c3d-a_b"])
def test_label_studios_upload_names_lead_to_the_photo(stem):
    index = ImageIndex.of(["photos/a b.jpg", "photos/b.jpg"])
    assert index.find_uploads(stem) == ["photos/a b.jpg"]
