"""Bindings and expressions, in the forms that people save them in."""

import io
from pathlib import Path

import numpy as np
import pytest

TABLE = np.array([[3, 0, 7], [1, 5, 2]])


def read_vector(masklc, source, length=3):
    """The values that masklc read, as the column that each row of the mask keeps."""
    mask = masklc.array("eval", "t[q] == kv && len(t) == q_len", "--bind", f"t={source}", *grid(length))
    assert (mask.sum(-1) == 1).all()
    return mask[0, 0].argmax(-1).tolist()


def read_table(masklc, source, *flags):
    mask = masklc.array("eval", "t[b, q] == kv", "--bind", f"t={source}", "--batch", 2, *grid(3), *flags)
    assert (mask.sum(-1) == 1).all()
    return mask[:, 0].argmax(-1).tolist()


def grid(length):
    return ["--q-len", length, "--kv-len", 8, "--q-offset", 0, "--device", "cpu"]


def saved(content, name="t.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize("code", ["u1", "i1", "i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("byte_order, order", [("<", "C"), (">", "F")])
def test_npy_is_read_in_every_dtype_and_order(masklc, code, byte_order, order):
    np.save("t.npy", np.array(TABLE, byte_order + code, order=order))
    assert read_table(masklc, "t.npy") == TABLE.tolist()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_is_read_in_every_version_under_any_name(masklc, version):
    assert read_table(masklc, saved(npy_bytes(TABLE, version), "table")) == TABLE.tolist()


def test_npy_bools_and_bfloat16_are_read(masklc):
    np.save("t.npy", TABLE > 2)
    assert read_table(masklc, "t.npy") == (TABLE > 2).tolist()
    np.save("t.npy", (TABLE.astype("f4").view("u4") >> 16).astype("u2").view("V2"))
    assert read_table(masklc, "t.npy") == TABLE.tolist()


def test_fortran_order_is_read_at_rank_three(masklc):
    table = np.random.default_rng(0).random((2, 3, 8)) < 0.5
    np.save("t.npy", np.asfortranarray(table))
    assert (masklc.array("eval", "t[b, q, kv]", "--bind", "t=t.npy", "--batch", 2, *grid(3))[:, 0] == table).all()


def test_a_scalar_comes_from_a_word_or_a_file(masklc):
    np.save("w.npy", np.int32(3))
    for source in "3", "+3", "0x3", "w.npy", saved("window\n3.0\n"):
        assert masklc.json("eval", "kv // w == 0", "--bind", f"w={source}", *grid(1))["kept"] == 3


@pytest.mark.parametrize(
    "content, cause",
    [
        (npy_bytes(TABLE)[:-1], "cut short"),
        (npy_bytes(TABLE) * 2, "more than one array"),
        (npy_bytes(TABLE)[:40], "damaged"),
        (npy_bytes(TABLE).replace(b"(2, 3)", b"(2,-3)"), "damaged"),
        (npy_bytes(TABLE).replace(b"NUMPY\1", b"NUMPY\4"), "version 4"),
        (npy_bytes(TABLE.astype(complex)), "<c16"),
        (npy_bytes(np.zeros(2, "i4,i4")), "records"),
        (npy_bytes(np.array([2**63], "u8")), "2^63"),
        (npy_bytes(np.zeros((1,) * 7)), "7 axes"),
        (b"1,2,3", "not a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_npy_is_refused_with_its_cause(masklc, content, cause):
    assert cause in masklc.error("check", "t[b, q] > 0", "--bind", f"t={saved(content, 't.npy')}")


def test_an_npz_is_named_as_an_archive(masklc):
    np.savez("t.npz", TABLE)
    assert "zip archive" in masklc.error("check", "t[q] > 0", "--bind", "t=t.npz")


@pytest.mark.parametrize(
    "content",
    [
        "3,0,7",
        "3; 0; 7;\n",
        "  3   0  7  ",
        "3\t0\t7",
        "3\r\n0\r\n7\r\n\r\n",
        "3\r0\r7",
        "3,\n0,\n7,\n",
        "3.0\n-0.0\n7.000000000000000000e+00\n",
        '"3","0","7"',
        "\ufeff3,\u00a00,\u00a07",
        "numéro\n3\n0\n7",
        "   t\n0  3\n1  0\n2  7\n",
        '"u" "t"\n"1" 5 3\n"2" 5 0\n"3" 5 7\n',
        "n = 3\n\n3\n0\n7\n",
        "Export 2024\n\ndocument id\n3\n0\n7\n",
        "# saved by numpy\n3\n0 # first\n7\n",
        ",0\n0,3\n1,0\n2,7\n",
        ",id\n0,3\n1,0\n2,7\n",
        "word,T,position\nthe,3,0\ncat,0,1\nsat,7,2\n",
        'word,t\n"a ""b"",\nc",3\nx#;\t,0\ne,7\n',
        "\uff13\n0\n7\n",
        "[3, 0, 7]",
        "[3 0\n 7]",
        "[3; 0; 7]",
        "(3, 0, 7,)",
        "// exported\n[3, 0, 7]  // ids",
        "array([3, 0, 7], dtype=int32)",
        "tensor([3., 0., 7.], device='cuda:0')",
    ],
    ids=repr,
)
def test_a_vector_is_read_from_text(masklc, content):
    assert read_vector(masklc, saved(content)) == [3, 0, 7]


def test_a_wrapped_list_and_an_inline_one_are_vectors(masklc):
    assert read_vector(masklc, saved("3 0 7\n1 5\n"), 5) == [3, 0, 7, 1, 5]
    assert read_vector(masklc, "[3,0,7]") == read_vector(masklc, "3,0,7") == [3, 0, 7]


@pytest.mark.parametrize(
    "content",
    [
        "3,0,7\n1,5,2\n",
        "a;b;c\n3,0;0,0;7,0\n1,0;5,0;2,0\n",
        ",0,1,2\n0,3,0,7\n1,1,5,2\n",
        "name,a,b,c\nfirst,3,0,7\nsecond,1,5,2\n",
        "block,0,1,2\n0,3,0,7\n1,1,5,2\n",
        "   a  b  c\n0  3  0  7\n1  1  5  2\n",
        "   0  1  2\n4  3  0  7\n9  1  5  2\n",
        '"V1" "V2" "V3"\n"1" 3 0 7\n"2" 1 5 2\n',
        '"","1","2","3"\n"1",3,0,7\n"2",1,5,2\n',
        '"1","2","3"\n3,0,7\n1,5,2\n',
        "My table\n3 0 7\n1 5 2\n",
        "[[3, 0, 7], [1, 5, 2]]",
        "[[3 0 7]\n [1 5 2]]",
        "[3, 0, 7]\n[1, 5, 2]\n",
        "[3 0 7; 1 5 2]",
    ],
    ids=repr,
)
def test_a_table_is_read_from_text(masklc, content):
    assert read_table(masklc, saved(content)) == TABLE.tolist()


@pytest.mark.parametrize(
    "content, cause, labels, table",
    [
        ("0,1,2\n3,0,7\n1,5,2\n", "number the columns", "header", TABLE.tolist()),
        ("0,1,2\n1,5,2\n", "number the columns", "none", [[0, 1, 2], [1, 5, 2]]),
        ("1 2 3\n1 0 0\n1 1 0\n", "number the columns", "header", [[1, 0, 0], [1, 1, 0]]),
        ("block,a,b,c\n0,3,0,7\n1,1,5,2\n", "number the rows", "index", TABLE.tolist()),
        ("1,3,0,7\n2,1,5,2\n3,0,0,0\n", "number the rows", "index", TABLE.tolist()),
    ],
    ids=repr,
)
def test_numbers_that_may_be_labels_need_the_users_word(masklc, content, cause, labels, table):
    assert cause in masklc.error("check", "t[b, q] > 0", "--bind", f"t={saved(content)}")
    assert read_table(masklc, saved(content), "--labels", labels) == table


def test_what_eval_prints_is_read_back(masklc):
    printed = masklc("eval", "window(3)", "--len", 30, "--device", "cpu").stdout
    for content in printed, printed[: printed.index("kept")]:
        assert masklc("eval", "t[q, kv]", "--bind", f"t={saved(content)}", "--len", 30).stdout == printed
    assert "digit for each" in masklc.error("check", "t[q, kv]", "--bind", f"t={saved('10' + chr(10) + '11')}")


def test_decimals_keep_their_precision(masklc):
    times = saved("t\n1700000000.5\n1700000010.5\n1700000020.5\n")
    assert masklc.json("eval", "0 <= t[q] - t[kv] < 15", "--bind", f"t={times}", "--len", 3)["kept"] == 5


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "holds no numbers"),
        ("1,,3", "line 1: a value is missing"),
        ("1\n2\nthree\n", "line 3: 'three' is not a number"),
        ("id\nN/A\n2\n", "line 2: 'N/A' is not a number"),
        ("1\n#N/A\n2\n", "line 2: '#N/A' is not a number"),
        ("id\n#DIV/0!\n2\n", "line 2: '#DIV/0!' is not a number"),
        ("id\nabout 1\n2\n", "line 2: 'about' is not a number"),
        ('id\n""\n2\n', "line 2: a value is missing"),
        ("0,4\n1,5\n", "2 rows and 2 columns"),
        ("512\n1,024\n", "comma before '024'"),
        ("1,500;2,500", "thousands or decimals"),
        ("[0, 0, ..., 9]", "not printed"),
        ("[1, 2", "brackets do not match"),
        ("[[1, 2], [3]]", "shapes [2] and [1]"),
        ('{"t": [1, 2]}', 'a JSON object ({"t": ...})'),
        ('{\n  "t": [1, 2]\n}', 'a JSON object ({"t": ...})'),
        ("t = [\n1,\n2\n]", "an assignment (t = ...)"),
        ("t = 1 2", "an assignment (t = ...)"),
        ("t <- c(1, 2)", "an assignment (t = ...)"),
        ("t: [1, 2]", "YAML object (t: ...)"),
        ("```csv\n1\n2\n```", "a code fence (```csv)"),
        ("[1] 3 0 7", "that R prints"),
        ("1\n2".encode("utf-16"), "--encoding utf-16"),
        ("numéro\n1".encode("latin-1"), "--encoding latin1"),
        ("[" * 100_000, "at most 6 axes"),
        ("1\n99999999999999999999\n", "64-bit"),
        (b"\x80\x04\x95\x00\x01\x02\x03", "not a text file"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_ambiguous_or_bad_text_is_refused_with_its_cause(masklc, content, cause):
    assert cause in masklc.error("check", "t[q] > 0", "--bind", f"t={saved(content)}")


@pytest.mark.parametrize(
    "mask, values, dtype",
    [
        ("t[q] // 2 == kv", "[1.0, 2.0]", "i32"),
        ("t[q] / 2 < kv", "[1.0, 2.0]", "f64"),
        ("t[q] < kv", "[1, 2.5]", "f64"),
        ("t[q] < kv", "[1, 5000000000]", "i64"),
        ("t[q]", "[True, FALSE]", "bool"),
    ],
)
def test_text_gets_the_dtype_that_its_values_and_use_need(masklc, mask, values, dtype):
    assert masklc.json("check", mask, "--bind", f"t={values}")["parameters"][0]["dtype"] == dtype


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16be", "cp1252"])
def test_an_expression_file_is_read_as_editors_save_it(masklc, encoding):
    saved("# fenêtre\r\nlet w\u00a0= 4;\r\n\tcausal && q - kv < w\r\n".encode(encoding), "mask.txt")
    flags = [] if encoding.startswith("utf-8") else ["--encoding", encoding]
    assert masklc.json("check", "@mask.txt", *flags) == masklc.json("check", "causal && q - kv < 4")


def test_an_expression_comes_from_standard_input(masklc):
    assert masklc.json("check", "-", stdin="q >= kv\n") == masklc.json("check", "causal")
    assert "standard input is empty" in masklc.error("check", "-")


@pytest.mark.parametrize("mask", ["", " "])
def test_an_empty_mask_is_refused(masklc, mask):
    assert "the mask is empty" in masklc.error("run", mask, "--len", 4)


def test_files_that_cannot_be_used_are_named(masklc):
    assert "cannot read absent.txt: No such file" in masklc.error("check", "@absent.txt")
    assert "Is a directory" in masklc.error("check", "t[q]", "--bind", "t=.")
    assert "cannot write absent/m.npy" in masklc.error("eval", "causal", "--len", 2, "-o", "absent/m.npy")
