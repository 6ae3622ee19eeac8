import numpy as np
import pytest
from generated_downloads import encode_runs
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from nnunet_mamba.datasets.run_lengths import decode_runs, read_masks
from nnunet_mamba.datasets.source import SourceFile
from nnunet_mamba.errors import UserError

TABLE = "id,class,segmentation\ncase1_day1_slice_0001,stomach,3 2 10 1\ncase1_day10_slice_0001,stomach,\n"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "train.csv").write_bytes(text.encode(encoding))
    scans = read_masks(SourceFile(str(path)))
    return {(name, *key): mask.runs for name, masks in scans.items() for key, mask in masks.items()}


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=24).filter(lambda shape: shape[0] != shape[1])))
def test_decoding_inverts_encoding_on_non_square_slices(mask):
    decoded = np.zeros_like(mask)
    decoded.flat[decode_runs(encode_runs(mask), mask.size)] = True
    np.testing.assert_array_equal(decoded, mask)


def test_runs_start_from_one_and_follow_rows():
    rows, columns = np.unravel_index(decode_runs("1 1 3 2", 6), (2, 3))
    assert (rows.tolist(), columns.tolist()) == ([0, 0, 1], [0, 2, 0])


def test_real_row_is_one_compact_blob(real_data):
    masks = read_masks(SourceFile(str(real_data / "uwmadison/one_real_row.csv")))
    rows, columns = np.divmod(decode_runs(masks["case123_day20"][65, "stomach"].runs, 266 * 266), 266)
    assert np.ptp(rows) == 17 > np.ptp(columns)  # 18 runs, one under the other


@pytest.mark.parametrize("runs", ["6 2", "0 1", "2 -1", "1 2 3", "1.5 2", "a b", "1 99999999999999999999", "1 6 1 6"])
def test_bad_runs_are_refused(runs):
    with pytest.raises(UserError):
        decode_runs(runs, 6)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace("\n", "\r"),
        "sep=;\nMasks\n\n" + TABLE.replace(",", ";") + ";;\n\n",
        TABLE.replace(",", "\t").upper(),
        '"' + TABLE.replace(",", '", "').replace("\n", '"\n"')[:-1],
        "".join(f"{index},{line},x\n" for index, line in enumerate(TABLE.splitlines())),
        TABLE.replace(",\n", ",NaN\n"),
        TABLE.replace(",\n", "\n"),
        TABLE + TABLE,
    ],
)
def test_saved_again_reads_the_same(tmp_path, text):
    assert read(tmp_path, text) == {("case1_day1", 1, "stomach"): "3 2 10 1", ("case1_day10", 1, "stomach"): ""}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("segmentation", "predicted"), "no header with the columns"),
        (TABLE.replace("stomach,3", "liver,3"), "line 2: the class 'liver'"),
        (TABLE.replace("case1_day10_", ""), "line 3: 'slice_0001' is not an id"),
        (TABLE.replace("day10", "day1"), "lines 2 and 3: two different masks"),
        (TABLE + '"' + "1 " * 99999, "not a well-formed CSV"),
    ],
)
def test_bad_table_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=f"train.csv.*{cause}"):
        read(tmp_path, text)
