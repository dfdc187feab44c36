import collections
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
from ray_ddp.data.images import decode, sets
from tests.pictures import COLOURS, class_folders, picture
from tests.processes import Process


def loaded(path, **more):
    train, val = read_images(path, 16, **more)
    parts = [part.raw(np.arange(len(part))) for part in (train, val)]
    return train.classes, [(pixels.tobytes(), labels.tolist()) for pixels, labels in parts]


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


def test_without_splits_a_fifth_of_each_class_is_held_out():
    class_folders("set", each=10)
    class_folders("set", each=1, classes={"rare": (0, 0, 0)})
    train, val = read_images("set", 16)
    assert collections.Counter(int(label) for _, label in val) == {0: 2, 1: 2, 3: 2}
    assert sorted([*train.rows, *val.rows]) == list(range(31))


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
    class_folders("set/val", classes={"Sky": COLOURS["sky"]})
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


def table_rows(root):
    return [(path.as_posix(), path.parent.name) for path in sorted(root.glob("*/*"), reverse=True)]


@pytest.mark.parametrize(
    ("top", "row", "encoding"),
    [
        ("path,label\n", "{0},{1}\n", "utf-8"),
        ("", "{0},{1}\n", "utf-8"),
        ("My photos;;\r\n;;\r\nID;Class;File Name\r\n", "7; {1} ;{2}\r\n;;\r\n", "cp1252"),
        ('sep=;\r\n"PATH";"Label"\r\n', '"{2}";"{1}"\r\n', "utf-8-sig"),
        ("Image\tCategory\r\n", "{0}\t{1}\r\n", "utf-16"),
    ],
)
def test_a_table_as_excel_saves_it_gives_the_folders_result(top, row, encoding):
    root = class_folders("set")
    rows = (row.format(path, label, path.replace("/", "\\")) for path, label in table_rows(root))
    Path("table.csv").write_bytes((top + "".join(rows)).encode(encoding))
    assert loaded("table.csv") == loaded(root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,cat\nb.png,\n", "line 3 has no label"),
        ("path,label\na.png,cat\na.png,dog\n", "line 3 and line 2 disagree"),
        ("path,label\na.png,cat\nb.png,Cat\n", "'Cat' and line 2 has 'cat'"),
        ("path,label\na.png,cat\nb.png,cat.\n", "line 3 has the label .* line 2 has"),
        ("path,label\na.png,cat,black\n", "line 2 has more cells"),
        ("a,b,c\n1.png,x,y\n", "cannot tell which columns"),
        ("path,split\na.png,train\nb.png,val\n", "splits where labels should be"),
        ('path,label\na.png,"c\nat"\n', "control character"),
        ("path,label\ngone.png,cat\n", "gone.png: no such file"),
        ("path,is_valid\na.png,0\nb.png,1\n", "splits where labels should be"),
        ("id,is_valid\na,0\nb,1\n", "splits where labels should be"),
        ("path,label,split\na.png,cat,0\nb.png,dog,1\n", "'split' holds 0 and 1.* is_valid"),
        ("path,label,valid\na.png,cat,yes\n", "'valid' holds yes.* is_valid"),
        ("path,label,is_valid\na.png,cat,1\nb.png,dog,\n", "line 3: 'is_valid' is '', not true"),
        ("path,label,set,is_valid\na.png,cat,train,1\n", "line 2: .*disagree about the split"),
        ("path,label,Usage\na.png,cat,Training\nb.png,cat,PublicTest\n", "'PublicTest', not"),
    ],
)
def test_an_ambiguous_table_is_named(text, message):
    Path("a.png").touch()
    Path("table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_images("table.csv", 16)


def two_splits():
    """Class folders, and each image's path, label and whether it is for validation."""
    class_folders("set/train")
    class_folders("set/val", each=2, first_seed=50)
    paths = sorted(Path("set").glob("*/*/*"))
    return [(path, path.parent.name, path.parts[1] == "val") for path in paths]


@pytest.mark.parametrize(
    ("header", "train", "val"),
    [
        ("is_valid", "False", "True"),
        ("Is Val", "0", "1"),
        ("is_training_image", "1.0", "0.0"),
        ("is_test", "no", "YES"),
        ("Subset", "Training", "valid"),
        ("data set", "train", "test"),
        ("is_train,is_test", "1,0", "0,0"),
    ],
)
def test_a_split_column_gives_the_split_folders_result(header, train, val):
    rows = [f"{path},{label},{val if held else train}" for path, label, held in two_splits()]
    Path("table.csv").write_text("\n".join([f"path,label,{header}", *rows]))
    assert loaded("table.csv") == loaded("set")


def test_splits_that_a_table_does_not_use_are_noted(notes):
    rows = [f"{path},{label},{int(held)}" for path, label, held in two_splits()]
    for name in ("train.csv", "valid.csv"):
        Path(name).write_text("\n".join(["path,label,kfold", *rows]))
    assert [len(part) for part in read_images("train.csv", 16)] == [18, 3]
    for unused in ("'kfold'", "valid.csv is not read", "run through train and val"):
        assert unused in "".join(notes)


def numbered(folder, header, table):
    """The images of set/ as folder/1.png and so on, and a table of their ids."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = [header]
    for number, path in enumerate(sorted(Path("set").glob("*/*")), 10):
        shutil.copy(path, f"{folder}/{number}.png")
        rows.append(f"{number},{path.parent.name}")
    Path(table).write_text("\n".join(rows))


@pytest.mark.parametrize(
    ("folder", "header"),
    [("", "path,label"), ("train", "id,label"), ("train/train", "id,breed"),
     ("train_images", "image_id,label"), ("images", "Id,Category")],
)  # fmt: skip
def test_ids_without_folder_or_extension_give_the_folders_result(folder, header):
    class_folders("set")
    numbered(f"kaggle/{folder}", header, "kaggle/labels.csv")
    assert loaded("kaggle/labels.csv") == loaded("set")


def test_an_id_that_fits_two_files_is_named():
    class_folders("set")
    numbered("kaggle/train", "id,label", "kaggle/labels.csv")
    Path("kaggle/test").mkdir()
    picture((0, 0, 0), 0).save("kaggle/test/10.png")
    with pytest.raises(InputError, match=r"'10' could be .*test/10.png or .*train/10.png"):
        read_images("kaggle/labels.csv", 16)
    table = Path("kaggle/labels.csv").rename("kaggle/trainLabels.csv")
    assert loaded(table) == loaded("set")
    with pytest.raises(InputError, match=r"no class folders .*here: trainLabels.csv"):
        read_images("kaggle", 16)
    picture((0, 0, 0), 0).save("kaggle/train/11.jpg")
    with pytest.raises(InputError, match=r"'11' could be .*11.jpg or .*11.png"):
        read_images(table, 16)


def test_a_flat_val_is_refused_and_a_flat_test_is_noted(notes):
    class_folders("set/train")
    class_folders("set", classes={"test": (0, 0, 0)})
    assert [len(part) for part in read_images("set", 16)] == [12, 3]
    assert "test is left out: it has 5 images" in notes[0]
    Path("set/test").rename("set/val")
    with pytest.raises(InputError, match=r"^.*val has 5 images but no class folders.*$"):
        read_images("set", 16)


def test_each_split_can_be_asked_for_by_name():
    two_splits()
    class_folders("set/test", each=1, first_seed=70)
    for name in ("train", "val", "test"):
        decoded = sets.decode_images("set", (3, 16, 16), False, split=name)
        theirs = [np.asarray(image).transpose(2, 0, 1) for image, _ in ImageFolder(f"set/{name}")]
        assert np.array_equal(decoded.pixels[decoded.named_rows(name)], theirs)
    assert sets.decode_images("set", (3, 16, 16), False).held_out_name() == "val"
    plain = sets.decode_images("set/train", (3, 16, 16), False)
    assert plain.held_out_name() is None
    assert plain.named_rows("val") == read_images("set/train", 16)[1].rows.tolist()
    with pytest.raises(InputError, match="no 'test' split"):
        plain.named_rows("test")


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
    assert loaded("set.npz") == loaded("set")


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
        for reader in ("decode_files", "measure_files"):
            patch.setattr(sets, reader, lambda *_: pytest.fail("a file was read again"))
        assert loaded(root) == before
    shutil.copy2(root / "sky/000.png", root / "cat/000.png")
    assert loaded(root) != before
    assert len(list(Path("cache").rglob("*.u8"))) == 2  # the pixels and their extents


def die_while_decoding():
    whole = sets.decode_files

    def partly(paths, *more):
        yield from whole(paths[:7], *more)
        os.kill(os.getpid(), 9)

    sets.decode_files = partly
    read_images("set", 16)


def test_the_cache_survives_being_killed_halfway():
    class_folders("set")
    Process(die_while_decoding).wait(-9)
    assert loaded("set") == loaded(class_folders("copy"))


def test_free_disk_is_checked_first(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_BYTES", 1 << 60)
    with pytest.raises(InputError, match=r"MB free\. Set RAY_DDP_CACHE"):
        read_images(class_folders("set"), 16)
