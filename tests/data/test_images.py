import hashlib
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from ray_ddp import InputError, read_images
from ray_ddp.data import cache
from ray_ddp.data.images import decode, decoded, sets
from ray_ddp.data.images.holdout import held_out_by_content
from tests.pictures import COLOURS, class_folders, picture
from tests.processes import Process


def loaded(path, **more):
    train, val = read_images(path, 16, **more)
    parts = [part.raw(np.arange(len(part))) for part in (train, val)]
    return train.classes, [(pixels.tobytes(), labels.tolist()) for pixels, labels in parts]


def table_rows(root):
    return [(path.as_posix(), path.parent.name) for path in sorted(root.glob("*/*"), reverse=True)]


def two_splits():
    """Class folders, and each image's path, label and whether it is for validation."""
    class_folders("set/train")
    class_folders("set/val", each=2, first_seed=50)
    paths = sorted(Path("set").glob("*/*/*"))
    return [(path, path.parent.name, path.parts[1] == "val") for path in paths]


def test_splits_agree_with_image_folder():
    class_folders("set/Train")
    class_folders("set/VALID", each=2, first_seed=50)
    class_folders("set/test", each=1)
    for ours, name in zip(read_images("set", 16), ("Train", "VALID"), strict=True):
        theirs = ImageFolder(f"set/{name}")
        assert list(ours.classes) == theirs.classes
        for (pixels, label), (image, expected) in zip(ours, theirs, strict=True):
            assert label == expected
            assert (pixels.permute(1, 2, 0).numpy() == np.asarray(image)).all()


def contents(dataset):
    return {pixels.numpy().tobytes() for pixels, _ in dataset}


def on_disk(paths):
    return {np.asarray(Image.open(path)).transpose(2, 0, 1).tobytes() for path in paths}


def test_the_images_whose_sha256_is_in_the_lowest_fifth_are_held_out():
    files = list(class_folders("set", each=40).glob("*/*"))
    low = [f for f in files if int(hashlib.sha256(f.read_bytes()).hexdigest(), 16) < 2**256 / 5]
    for size in (8, 16):
        train, val = read_images("set", size)
        assert (len(train), len(val)) == (len(files) - len(low), len(low))
    assert contents(val) == on_disk(low)


def test_no_image_changes_sides_when_others_are_added_removed_renamed_or_copied():
    root = class_folders("set", each=40)
    before = [contents(part) for part in read_images(root, 16)]
    for number, file in enumerate(sorted(root.glob("*/*"))):
        if number % 3 == 0:
            shutil.copy(file, root / f"cat/copy {number}.png")
        file.rename(file.with_stem(str(999 - number))) if number % 7 else file.unlink()
    for seed in range(100, 110):
        picture((9, 9, 9), seed).save(root / f"sky/{seed}.png")
    train, val = (contents(part) for part in read_images(root, 16))
    assert not (train | before[0]) & (val | before[1])


def test_an_npz_is_split_by_content_too():
    pixels = np.random.default_rng(0).integers(0, 256, (100, 16, 16, 3), np.uint8)
    labels = np.arange(100) % 2
    np.savez("set.npz", x=pixels[1:], y=labels[1:])
    np.savez("more.npz", x_train=np.concatenate([pixels[::-1], pixels]).transpose(0, 3, 1, 2),
             y_train=[*labels[::-1], *labels], x_test=255 - pixels, y_test=labels)  # fmt: skip
    for few, more in zip(read_images("set.npz", 16), read_images("more.npz", 16), strict=True):
        assert contents(few) <= contents(more)
        assert len(more) == 2 * len(contents(more)) <= 2 * len(few) + 2


@pytest.mark.parametrize(
    ("labels", "digests", "held_out"),
    [
        ("aaa", [1, 2, 3], [1, 2]),
        ("aaa", [2**63, 2**63 + 1, 2**63 + 2], [2**63]),
        ("aabb", [1, 1, 2**63, 2**63], []),
        ("aab", [1, 2, 1], []),
    ],
)
def test_a_small_class_is_trained_on_and_if_possible_held_out(labels, digests, held_out):
    digests = np.array(digests, np.uint64)
    assert digests[held_out_by_content(labels, digests)].tolist() == held_out


def test_a_test_folder_is_not_the_validation_set():
    class_folders("set/train")
    test = class_folders("set/test", first_seed=50)
    assert loaded("set") == loaded("set/train")
    assert contents(read_images("set", 16)[1].test_set()) == on_disk(test.glob("*/*"))


def test_copies_of_training_images_are_left_out_of_a_validation_folder(notes):
    class_folders("set/train")
    val = class_folders("set/val", each=3, first_seed=4)
    assert contents(read_images("set", 16)[1]) == on_disk(val.glob("*/00[12].png"))
    assert "3 images of 9" in notes[0]


def test_images_without_an_extension_go_by_content():
    clean, bare = class_folders("clean"), class_folders("bare")
    for file, end in zip(
        sorted(bare.glob("sky/*")), ("", ".0042", ".jpg?w=9", "", ""), strict=True
    ):
        file.rename(file.with_name(file.stem + end))
    (bare / "sky/README").write_text("Photos of the sky")
    picture((0, 0, 0), 0).save(bare / "cat/000.nef", "TIFF")
    assert loaded(bare) == loaded(clean)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.jp2", "fox has 1 file, such as a.jp2, and no image"), ("a.png", "of the class 'fox'")],
)
def test_a_class_without_a_readable_image_is_refused(name, message):
    (class_folders("set") / "fox").mkdir()
    Path("set/fox", name).write_text("unreadable")
    with pytest.raises(InputError, match=message):
        read_images("set", 16, skip_bad_images=True)


def test_an_untidy_folder_gives_the_clean_ones_result():
    clean, untidy = class_folders("clean"), class_folders("untidy")
    for junk in (".DS_Store", "cat/._000.png", "cat/Thumbs.db", "__MACOSX/cat/0.png", "notes.txt",
                 ".ipynb_checkpoints/0.png", "sky/@eaDir/0.png", "empty/desktop.ini"):  # fmt: skip
        (untidy / junk).parent.mkdir(parents=True, exist_ok=True)
        (untidy / junk).write_text("junk")
    (untidy / "cat/001.png").rename(untidy / "cat/001.PNG")
    (untidy / "blé").rename(untidy / unicodedata.normalize("NFD", "blé"))
    assert loaded(untidy) == loaded(clean)


def test_every_kind_of_image_decodes_to_the_same_pixels():
    grey = picture((120, 120, 120), 0).convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.save("grey.png")
    grey.convert("P").save("palette.png")
    grey.convert("RGBA").save("alpha.png")
    grey.convert("CMYK").save("cmyk.tif")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("deep.png")
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=turned)
    for path in Path().glob("*.*"):
        assert (decode.decode_file(path, (3, 16, 16)) == np.asarray(grey)).all(), path


def test_a_wide_image_is_cropped_not_squeezed():
    wide = Image.new("RGB", (300, 100), "red")
    wide.paste("blue", (90, 0, 210, 100))
    wide.save("wide.png")
    assert (decode.decode_file(Path("wide.png"), (3, 10, 10))[2] == 255).all()


def test_labels_follow_the_training_set():
    class_folders("set/train")
    class_folders("set/val", classes={"Sky": COLOURS["sky"]}, first_seed=50)
    assert {int(label) for _, label in read_images("set", 16)[1]} == {2}
    class_folders("set/val", classes={"cats": (0, 0, 0)})
    with pytest.raises(InputError, match=r"'cats' .* not in the training set. Did you mean cat"):
        read_images("set", 16)


def test_a_class_may_be_called_train():
    class_folders("set", classes={"car": (9, 9, 9), "train": (99, 99, 99)})
    assert loaded("set")[0] == ("car", "train")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["set/train", "set/val", "set/valid"], "same kind of split"),
        (["set/train", "set/holdout"], "could be a split or a class"),
        (["set/seg_train", "set/seg_test"], "look like splits, not classes"),
        (["set/wrapper"], "at least 2 are needed"),
        (["set/" + "deep/" * 10], "nested deeper"),
    ],
)
def test_ambiguous_layouts_are_named(folders, message):
    for folder in folders:
        class_folders(folder, each=1)
    with pytest.raises(InputError, match=message):
        read_images("set", 16)


def test_all_damaged_images_are_listed_and_can_be_skipped(monkeypatch):
    clean, root = class_folders("clean"), class_folders("set")
    (root / "cat/cut.png").write_bytes((root / "cat/000.png").read_bytes()[:90])
    (root / "sky/empty.jpg").touch()
    Image.new("1", (2000, 1000)).save(root / "sky/huge.png")
    monkeypatch.setattr(decode, "MAX_PIXELS", 1_000_000)
    with pytest.raises(InputError, match=r"(?s)3 of 18.*cut.png.*empty.jpg.*huge.png.*1,000,000"):
        read_images(root, 16)
    assert loaded(root, skip_bad_images=True) == loaded(clean)
    assert len(read_images(root, 16, skip_bad_images=True)[0].skipped) == 3


def test_a_flat_val_is_refused_and_a_flat_test_is_noted(notes):
    class_folders("set/train")
    class_folders("set", classes={"test": (0, 0, 0)})
    assert loaded("set") == loaded("set/train")
    assert "test is left out: it has 5 images" in notes[0]
    Path("set/test").rename("set/val")
    with pytest.raises(InputError, match=r"^.*val has 5 images but no class folders.*$"):
        read_images("set", 16)


def test_each_split_can_be_asked_for_by_name():
    two_splits()
    class_folders("set/test", each=1, first_seed=70)
    for split, name in (("train", "train"), ("validation", "val"), ("test", "test")):
        found = decoded.decode_images("set", (3, 16, 16), False, for_test=split == "test")
        theirs = [np.asarray(image).transpose(2, 0, 1) for image, _ in ImageFolder(f"set/{name}")]
        assert np.array_equal(found.pixels[sets.named_rows(found, split)], theirs)
    with pytest.raises(InputError, match="no 'test' split"):
        sets.named_rows(decoded.decode_images("set/train", (3, 16, 16), False), "test")


def test_files_passed_over_are_counted(notes):
    root = class_folders("set")
    for name in ("cat/a.jp2", "sky/b.JP2", "sky/c", "sky/Thumbs.db", "sky/.hidden"):
        (root / name).touch()
    read_images(root, 16)
    (note,) = notes
    assert "3 files" in note
    assert note.endswith("2 .jp2, 1 with none.")


def test_a_long_list_of_bad_files_is_cut_short_and_escaped():
    rows = [f"{path},{label}" for path, label in table_rows(class_folders("set"))]
    rows += [f"gone\x1b[2J{number}.png,cat" for number in range(500)]
    Path("table.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="500 of 515") as raised:
        read_images("table.csv", 16)
    lines = str(raised.value).splitlines()
    assert (len(lines), lines[-1]) == (22, "  and 480 more")
    assert "gone\\x1b[2J0.png" in lines[1]


@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2) / 255, np.asfortranarray]
)
def test_an_npz_gives_the_folders_result(change):
    theirs = ImageFolder(class_folders("set"))
    pixels = np.stack([np.asarray(image) for image, _ in theirs])
    np.savez_compressed("set.npz", x=change(pixels), y=np.array(theirs.classes)[theirs.targets])
    train, val = read_images("set.npz", 16)
    assert list(train.classes) == theirs.classes
    assert sorted([*train.rows, *val.rows]) == list(range(len(theirs)))
    for part in (train, val):
        images, labels = part.raw(np.arange(len(part)))
        assert np.array_equal(images.transpose(0, 2, 3, 1), pixels[part.rows])
        assert np.array_equal(labels, np.array(theirs.targets)[part.rows])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_an_npz_is_never_unpickled():
    np.savez("set.npz", x=np.zeros((1, 8, 8), np.uint8), y=np.array([MakesAFolder()]))
    with pytest.raises(InputError, match="pickled"):
        read_images("set.npz", 16)
    assert not Path("unpickled").exists()


def test_the_cache_is_reused_until_a_file_changes(monkeypatch):
    root = class_folders("set")
    before = loaded(root)
    with monkeypatch.context() as patch:
        for reader in ("decode_files", "measure_files", "digest_files"):
            patch.setattr(decoded, reader, lambda *_: pytest.fail("a file was read again"))
        assert loaded(root) == before
    shutil.copy2(root / "sky/000.png", root / "cat/000.png")
    assert loaded(root) != before
    assert len(list(Path("cache").rglob("*.u8"))) == 3  # the pixels, extents and digests


def die_while_decoding():
    whole = decoded.decode_files

    def partly(paths, *more):
        yield from whole(paths[:7], *more)
        os.kill(os.getpid(), 9)

    decoded.decode_files = partly
    read_images("set", 16)


def test_the_cache_survives_being_killed_halfway():
    class_folders("set")
    Process(die_while_decoding).wait(-9)
    assert loaded("set") == loaded(class_folders("copy"))


def test_free_disk_is_checked_first(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_BYTES", 1 << 60)
    with pytest.raises(InputError, match=r"MB free\. Set RAY_DDP_CACHE"):
        read_images(class_folders("set"), 16)
