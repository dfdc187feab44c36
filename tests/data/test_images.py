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


def table_rows(root):
    return [(path.as_posix(), path.parent.name) for path in sorted(root.glob("*/*"), reverse=True)]


@pytest.mark.parametrize(
    ("top", "row", "encoding"),
    [
        ("path,label\n", "{0},{1}\n", "utf-8"),
        ("", "{0},{1}\n", "utf-8"),
        ("My photos;;\r\n;;\r\nID;Class;File Name\r\n", "7; {1} ;{2}\r\n;;\r\n", "utf-8"),
        ("id|photo|species\r", "7|{0}|{1}\r", "utf-8"),
        ('sep=;\r\n"PATH";"Label"\r\n', '"{2}";"{1}"\r\n', "utf-8-sig"),
        ("Image\tCategory\r\n", "{0}\t{1}\r\n", "utf-8-sig"),
    ],
)
def test_a_table_as_excel_saves_it_gives_the_folders_result(top, row, encoding):
    root = class_folders("set")
    rows = (row.format(path, label, path.replace("/", "\\")) for path, label in table_rows(root))
    Path("table.csv").write_bytes((top + "".join(rows)).encode(encoding))
    assert loaded("table.csv") == loaded(root)


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16", "utf-16-le", "utf-32"])
def test_a_table_in_another_encoding_is_refused(encoding):
    Path("table.csv").write_text("path,label\na.png,кошка\n", encoding)
    with pytest.raises(InputError, match="Save it as 'CSV UTF-8'"):
        read_images("table.csv", 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,cat\nb.png,\n", "line 3 has no label"),
        ("path,label\na.png,cat\na.png,dog\n", "line 3 and line 2 disagree"),
        ("path,label\na.png,cat\nb.png,Cat\n", "'Cat' and line 2 has 'cat'"),
        ("path,label\na.png,cat\nb.png,cat.\n", "line 3 has the label .* line 2 has"),
        ("path,label\na.png,cat,black\n", "line 2 has more cells"),
        ("a,b,c\n1.png,x,y\n", "cannot tell from line 1"),
        ("\nExported,today\npath,label\na.png,cat\n", "cannot tell from line 2"),
        ("id,photo\n1,a.png\n", "cannot tell from line 1"),
        ("table.csv,cat\na.png,dog\n", "cannot tell from line 1"),
        ("a.png;cat, black\n", "line 1, has ',' and ';'"),
        ('path,label,note\na.png,cat,"big\nb.png,dog,\n', "line 2: .*Check its quotes"),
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
        ("In validation", "no", "YES"),
        ("Subset", "Training", "valid"),
        ("data set", "train", "val"),
        ("is_train,is_test", "1,0", "0,0"),
    ],
)
def test_a_split_column_gives_the_split_folders_result(header, train, val):
    rows = [f"{path},{label},{val if held else train}" for path, label, held in two_splits()]
    Path("table.csv").write_text("\n".join([f"path,label,{header}", *rows]))
    assert loaded("table.csv") == loaded("set")


def write_table(name, paths):
    Path(name).write_text("\n".join(["path,label", *(f"{p},{p.parent.name}" for p in paths)]))
    return name


@pytest.mark.parametrize("names", [("train", "test"), ("seg_train", "x/Test2017")])
def test_a_table_without_a_split_column_goes_by_its_folders(names):
    train = class_folders(f"test/{names[0]}")
    test = class_folders(f"test/{names[1]}", first_seed=50)
    table = write_table("table.csv", Path("test").rglob("*.png"))
    assert loaded(table) == loaded(train)
    assert contents(read_images(table, 16)[1].test_set()) == on_disk(test.glob("*/*"))
    class_folders("test/more", first_seed=70)
    with pytest.raises(InputError, match=r"in no split's folder. Add a column 'split'"):
        read_images(write_table(table, Path("test").rglob("*.png")), 16)


def test_a_tables_folder_that_is_named_after_its_class_is_no_split():
    root = class_folders("set", classes={"test tube": (9, 9, 9), "train": (99, 99, 99)})
    assert loaded(write_table("table.csv", root.glob("*/*"))) == loaded(root)


def test_splits_that_a_table_does_not_use_are_noted(notes):
    rows = [f"{path},{label},1" for path, label in table_rows(class_folders("set"))]
    for name in ("train.csv", "valid.csv"):
        Path(name).write_text("\n".join(["path,label,kfold", *rows]))
    assert loaded("train.csv") == loaded("set")
    for unused in ("'kfold'", "valid.csv is not read"):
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
