"""A table of paths and labels gives what the same images in class folders give."""

import shutil
from pathlib import Path

import pytest

from ray_ddp import InputError, read_images
from tests.data.test_images import contents, loaded, on_disk, table_rows, two_splits
from tests.pictures import class_folders, picture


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
