from fleetspec.spec.replacing import replace_file


def test_a_file_with_the_longest_name_is_replaced(tmp_path):
    path = tmp_path / ("a" * 255)
    path.write_bytes(b"old")
    replace_file(path, b"new")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]
