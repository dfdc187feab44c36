"""The bytes of a --config file are read as YAML defines it, or refused."""

from pathlib import Path

import pytest

from ray_ddp import InputError
from ray_ddp.config_file import read_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_quoted_value_is_kept_to_the_character(encoding):
    Path("a.yaml").write_text('data: "кошка\xa0и\tёж"\n', encoding)
    assert read_settings("a.yaml") == {"data": "кошка\xa0и\tёж"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data: кошка".encode("cp1251"), "not plain text in UTF-8"),
        ("lr: 1".encode("utf-16-le"), "not plain text in UTF-8"),
        (b"lr:\t1", "line 1, is not valid YAML.*no tabs"),
        ("lr:\xa01".encode(), "no-break spaces"),
        ("name: a\xa0# first".encode(), "line 1, has a no-break space"),
    ],
)
def test_what_is_not_plain_yaml_is_named(content, message):
    Path("a.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_settings("a.yaml")
