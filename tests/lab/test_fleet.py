"""Fleet files as people and spreadsheets write them."""

import pytest

from fedahp_plugins import ConfigError
from fedahp_plugins.lab.fleet import Device, read_devices


@pytest.mark.parametrize(
    "text",
    [
        "slowdown,up,down\n1.5,2,3\n",
        "name,slowdown,up,down\n# at home\n#1,1.5,2,3\nTotal,1.5,2,3\n",
        "\ufeffMy fleet\r\n\r\nName; Down ;UP;Slowdown\r\n;;;\r\npi;3;2;1,5\r\n",
        'up\tdown\tslowdown\n"2"\t3.0\t1.5\n\n',
    ],
)
def test_a_fleet_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "f.csv").write_bytes(text.encode())
    assert read_devices(tmp_path / "f.csv") == [Device(1.5, 2, 3)]


@pytest.mark.parametrize(
    ("row", "said"),
    [('"1,500",2,3', "decimals or thousands"), ("1,5,2,3", "more cells"), ("1,0,3", "line 2, up")],
)
def test_an_ambiguous_fleet_is_refused(tmp_path, row, said):
    (tmp_path / "f.csv").write_text(f"slowdown,up,down\n{row}\n")
    with pytest.raises(ConfigError, match=said):
        read_devices(tmp_path / "f.csv")


@pytest.mark.parametrize(
    "text",
    [
        "slowdown;up;down\n1,5;2;3\n1;1.200;3",
        "slowdown;up;down\n1;2;3\n1;1.200;3",
        "slowdown;up;down\n1.5;2,5;3\n1;1.200;3",
        "slowdown\tup\tdown\tprice\n1\t2\t3\t9,99\n1\t1.200\t3",
        'slowdown,up,down\n1,2,3\n1,1.200,"0,5"',
    ],
)
def test_a_point_may_group_thousands_where_commas_may_mark_decimals(tmp_path, text):
    (tmp_path / "f.csv").write_text(text)
    with pytest.raises(ConfigError, match=r"line 3, up: '1\.200' is ambiguous.*1200 or 1\.2000"):
        read_devices(tmp_path / "f.csv")


@pytest.mark.parametrize(
    ("row", "up"),
    [
        ("1,1.200,3", 1.2),
        ("1.5;1.200;3", 1.2),
        ("1,5;1.2000;3", 1.2),
        ("1,5;0.200;3", 0.2),
        ("1,5;1.200,5;3", 1200.5),
        ('1,"1,200.5",3', 1200.5),
        ("1,5;1\u00a0200;3", 1200),
        ("1;1'200.5;3", 1200.5),
    ],
)
def test_a_number_with_one_meaning_is_read(tmp_path, row, up):
    header = "slowdown;up;down" if ";" in row else "slowdown,up,down"
    (tmp_path / "f.csv").write_text(f"{header}\n{row}\n", encoding="utf-8")
    assert read_devices(tmp_path / "f.csv")[0].up == up


def test_a_decimal_comma_cannot_push_a_value_into_an_unnamed_column(tmp_path):
    (tmp_path / "f.csv").write_text("slowdown,up,down,,\n1,5,2,3,\n")
    with pytest.raises(ConfigError, match="more cells"):
        read_devices(tmp_path / "f.csv")
