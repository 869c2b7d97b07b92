import pytest

from jaxnn.cli.ahead import prepared


@pytest.mark.parametrize("sizes", [[], [1], [1, None, 2, 1, 3, 3, None, 4, 2]])
def test_files_keep_their_order_and_each_size_is_prepared_once_before_its_files(sizes):
    done, given = [], []

    def prepare(size):
        done.append(size)
        if size == 3:
            raise ValueError("It is raised again, and reported, when the file runs.")

    for index in prepared(range(len(sizes)), sizes.__getitem__, prepare):
        assert sizes[index] is None or sizes[index] in done
        given.append(index)
    assert given == list(range(len(sizes)))
    assert sorted(done) == sorted(set(sizes) - {None})
