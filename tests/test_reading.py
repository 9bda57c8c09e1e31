"""Lists, logs and command lines are read as their own programs mean them."""

import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convforge.cases import DEFAULT_LIST
from convforge.cli.options import parse_shard
from convforge.reading import ck, listing, miopen, miopen_flags

HEADER = "family,name,dtype,n,c,k,groups,input,filter,stride,dilation,pad_left,pad_right\n"
LIST = HEADER + "é,a,fp16,2,4,6,2,9x9,3x3,2x2,1x1,1x1,1x1\ncausal,b,fp32,2,4,4,4,20,4,1,1,3,0\n"
LINE = "convfp16 -n 8 -c 16 -H 12 -W 10 -k 32 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 -g 2 -F 1 -t 1"
LOGGED = "MIOpen(HIP): Command [{}] ./bin/MIOpenDriver "
TAIL = "2 2 8 16 8 3 1 12 10 2 1 1 1 1 0 1 0"
ALL = {"forward": 1, "backward_data": 1, "backward_weight": 1}


@pytest.fixture
def problems(command):
    def read(text):
        result = command("list", "-", input=text)
        assert result.exit_code == 0 and not result.stderr, result.output
        return [json.loads(line) for line in result.stdout.splitlines()]

    return read


def test_a_convolution_has_every_key(problems):
    sizes = {"n": 8, "c": 16, "k": 32, "groups": 2, "input": [12, 10], "filter": [3, 1], "stride": [2, 1]}
    sizes |= {"dilation": [1, 1], "pad_left": [1, 0], "pad_right": [1, 0], "layouts": ["NCHW", "KCYX", "NKHW"]}
    assert problems(LINE) == [{"op": "conv", "dtype": "fp16", **sizes, "bias": False, "count": {"forward": 1}}]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MIOpenDriver conv", {"n": 100, "c": 3, "k": 32, "input": [32, 32], "count": ALL}),
        ("conv -F 1 -F 6 -g 0", {"groups": 1, "count": {"backward_data": 1, "backward_weight": 1}}),
        ("convint8 -n 1", {"dtype": "int8", "count": {"forward": 1}}),
        ("conv -M 0 -b 1", {"precision": "tf32", "bias": True}),
        ("convbfp16 -M 0", {"precision": None}),
        ("conv -_ 3 -! 5 -@ 1 -# 2 -$ 0 -^ 1", {"input": [5, 32, 32], "stride": [2, 1, 1], "filter": [1, 3, 3]}),
        ("conv --conv_stride_d 0 --in_layout nhwc -f CHWN", {"layouts": ["NHWC", "CYXK", "NKHW"]}),
        ("conv -z same -y 4 -x 5", {"pad_left": [1, 2], "pad_right": [1, 2]}),
        ("conv -z valid -p 1 -l 2", {"pad_left": [1, 0]}),
        ("conv -m trans -c 4 -k 6 -g 2 -u 2 -Y 1 -f NHWC", {"k": 6, "output_padding": [1, 0], "op": "conv_transpose"}),
        (LOGGED.format("LogCmdConvolution") + "conv -m trans -c 4 -k 6 -g 2", {"k": 12}),
        (LOGGED.format("LogCmdFindConvolution") + LINE, {"count": {}}),
        ("pool -v 2 -u 3 -M 1", {"stride": [2, 3], "index_mode": "image", "k": None, "groups": None}),
        ("pool --input 2x3x8x8,192x1x24x3 -m avg_in", {"layouts": ["NHWC"], "count_include_pad": True}),
        ("pool --input 2x3x8x8,400x100x10x1", {"strides": [[400, 100, 10, 1], None, [400, 100, 10, 1], None]}),
        ("pool -W 2x3x5x8x8 -Z 2 -z same", {"pad_left": [0, 1, 1], "pad_right": [1, 1, 1], "index_mode": "image"}),
        ("pool -d 3 -n 2 -c 4 -D 5 -H 6 -W 7 -m avg -F 2", {"input": [5, 6, 7], "count": {"backward_data": 1}}),
        ("pool -W 9 -F 0", {"input": [32, 9], "count": {"forward": 1, "backward_data": 1}}),
        (LOGGED.format("Pooling_logging_cmd") + "pool --input 2x3x8x8 -F 0", {"count": {"backward_data": 1}}),
        ("tensorop -o 4 -A 2", {"op": "tensor_op", "operator": "min", "input": [32, 32], "filter": None}),
        (TAIL + " # wide", {"c": 16, "k": 32, "groups": 2, "layouts": ["NHWC", "KYXC", "NHWK"], "count": ALL}),
        ("1 128 256 192 3 71 2 1 1 0", {"n": 128, "k": 256, "groups": 1, "input": [71], "pad_right": [0]}),
        (
            f"./ckProfiler grouped_conv_fwd 2 0 0 1 1 0 1 {TAIL}",
            {"dtype": "bf16", "layouts": ["GNHWC", "KYXC", "GNHWK"]},
        ),
        (f"grouped_conv_fwd 0 1 1 1 0 1 {TAIL}", {"precision": "ieee", "layouts": ["NHWC", "KYXC", "NHWK"]}),
        (f"grouped_conv_bwd_weight 2 4 1 1 0 1 {TAIL} -1", {"types": ["bf16", "fp32", "bf16"], "k": 32}),
        (f"grouped_conv_bwd_data 1 1 1 1 0 1 {TAIL} 2", {"n": 8, "count": {"backward_data": 1}}),
        (f"grouped_conv_bwd_data 1 1 1 1 0 1 {TAIL}", {"n": 8, "pad_right": [1, 0]}),
        ("max_pool2d_fwd 0 1 1 0 1 1 --length 2 8 9 7 --pad2 0 1", {"dtype": "fp32", "pad_right": [0, 1]}),
        ("CBAInfer -F 4", {"n": 32, "epilogue": ["bias", "relu"], "count": {"forward": 1}}),
        ("CBAInferbfp16 -J 0 -M 1 -m 7 -A 6", {"epilogue": ["bias", "batch_norm(1e-06)", "clamp(0, 6)"]}),
        ("CAInferfp16 -m 2 -B 3 -z other -p 1", {"epilogue": ["tanh(1, 3)"], "pad_left": [1, 0]}),
        ("CBAInfer -F 3 -_ 3 -! 4", {"epilogue": ["batch_norm_per_pixel(1e-06)"], "input": [4, 32, 32]}),
        (LOGGED.format("LogCmdFusion") + "CBAInferfp16 -F 4 -n 2 -g 1", {"dtype": "bf16"}),
        (LOGGED.format("LogCmdFusion") + "CAInferfp16 -J 5 -n 2 -g 1", {"dtype": "fp16", "epilogue": ["relu"]}),
        (
            LOGGED.format("LogCmdFusion") + "CBAInfer -J 2 -n 2 -c 4 -D 5 -H 6 -W 7 -m 1 -I 0",
            {"op": "tensor_op", "input": [5, 6, 7], "epilogue": ["batch_norm(1e-06)", "relu"]},
        ),
        (f"grouped_conv_fwd_bias_clamp 1 1 0 1 1 0 1 {TAIL}", {"epilogue": ["add", "clamp(0, 256)"], "k": 32}),
        (f"grouped_conv_fwd_clamp 1 1 0 1 1 0 1 {TAIL}", {"epilogue": ["relu"], "dtype": "fp16"}),
        (f"grouped_conv_fwd_clamp 1 0 1 1 1 0 1 {TAIL}", {"dtype": "bf16", "layouts": ["NHWC", "KYXC", "NHWK"]}),
        (f"grouped_conv_fwd_outelementop 2 1 1 1 1 0 1 {TAIL}", {"types": ["fp8", "bf8", "fp8"]}),
        ("conv_fwd_bias_relu_add 1 1 1 1 1 1 0 1 8 16 4 3 3 9 9 1 1 1 1 1 1 0 0", {"k": 16, "pad_right": [0, 0]}),
        (f"grouped_conv_bwd_data_tile 1 1 1 1 0 1 {TAIL} 0 --instance 3", {"count": {"backward_data": 1}}),
        ("pool2d_fwd 1 1 1 --avg", {"op": "avg_pool", "n": 128, "input": [71, 71]}),
        ("pool2d_fwd 1 1 1 2 3 2 2 9 9 1 1 2 2 0 0 1 1", {"dilation": [2, 2], "index_mode": "buffer"}),
    ],
)
def test_a_line_means_what_its_program_does(problems, line, expected):
    (found,) = problems(line)
    assert {key: found.get(key) for key in expected} == expected


def test_prefixes_prompts_and_unrelated_lines(problems):
    forms = [
        f"140231 MIOpen(OpenCL) 12.5: Command [LogCmdConvolution] MIOpenDriver.exe {LINE} -S 7",
        f"me@box:/opt/bin# MIOPEN_FIND_MODE=1 ./MIOpenDriver {LINE} 2>&1 | tee log",
        f"\x1b[32m$ MIOpenDriver {LINE}\x1b[0m",
        f"  {LINE}\t# the first layer",
        f'"./bin/MIOpenDriver {LINE}",,',
        "MIOpenDriver " + LINE.replace(" -y", " \\\n  -y"),
    ]
    noise = [
        f"# {LINE}",
        "MIOpenDriver crashed again",
        "input dtype=half, filter 3",
        "10 2 3 4 5 6 7 8",
        "x" * 200_000,
        "conv",
    ]
    (found,) = problems(
        "\r\n".join(line for pair in zip(noise, forms, strict=True) for line in pair).encode() + b"\n\xff"
    )
    assert found["count"] == {"forward": len(forms)}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MIOpenDriver softmax -n 2", "the operation is 'softmax'"),
        ("conv -n5 1", "'-n5' is not a flag"),
        ("conv -n", "-n has no value"),
        (LOGGED.format("LogCmdConvolution") + LINE[:-14], "cut short"),
        ('conv -n 8" -c 3', "quotes do not pair"),
        ("conv -n 8 -c 3\n-n 4 -c 5", "repeats some of its flags"),
        ("conv -n 8 -k 1\n28", "also whole without it"),
        ("conv -n 8\n--batch 4", "'--batch' is not a flag"),
        ("      2 " + TAIL[2:], "may be a count"),
        ("conv -n two", "--batchsize is 'two'"),
        ("conv -n 0", "n is '0'"),
        ("conv -c 5 -g 2", "divisor"),
        ("conv -y 40", "fits the padded input"),
        ("conv -m trans -H 1 -p 2", "leaves some of the output"),
        ("conv -m trans -Y 1", "less than the stride"),
        ("conv -I NDHWC", "the letters NCHW"),
        ("conv -Z 1 -L 4", "split the channels"),
        ("pool --output 1x1x1x1", "expected 100x3x30x30"),
        (TAIL + " 1 1", "the problem has 19 numbers"),
        ("grouped_conv_fwd 9 1 1 1 0 1 " + TAIL, "type is '9'"),
        ("conv " + "-n 1 " * 20_000, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_command_is_reported_and_the_rest_are_read(command, line, cause):
    result = command("list", input=f"{LINE}\n\n{line}\n{LINE}\n")
    assert "line 3: " in result.stderr and cause in result.stderr
    assert json.loads(result.stdout)["count"] == {"forward": 2}


def test_a_list_saved_by_a_spreadsheet_reads_the_same(problems):
    saved = (
        "My layers,,\r\n" + LIST.replace("family", "Family").replace("\n", ",\r\n").replace(",a,", ',"a",') + ",,,\r\n"
    )
    assert problems(saved.encode("utf-8-sig")) == problems(LIST)
    assert len(listing.read_cases(DEFAULT_LIST)) == 52


@pytest.mark.parametrize(
    ("text", "encoding", "status", "message"),
    [
        (LIST, "utf-16", 2, "not UTF-8"),
        (LINE, "utf-16-le", 2, "not UTF-8"),
        (LIST, "cp1252", 0, "line 2: it is not UTF-8"),
        (LIST.replace("k,groups", "filters,g"), "utf-8", 2, "line 1: the header must name each of k, groups once"),
        (LIST.replace("9x9", '"112,112"'), "utf-8", 0, "line 2: input is '112,112', which may mean 112x112 or 112112"),
        (LIST.replace(",", ";").replace(";2;4;6", ";2.000;4;6"), "utf-8", 0, "line 2: n is '2.000', which may mean"),
        (LIST.replace(",2,4,6", ",1.50E+05,4,6"), "utf-8", 0, "line 2: n is '1.50E+05', which may be rounded"),
        (LIST.replace(",2,4,6", ",2.5,4,6"), "utf-8", 0, "line 2: n is '2.5'"),
        (LIST.replace(",a,", ',"a,'), "utf-8", 2, "A quote keeps the row open until line 3"),
        (LIST.replace("9x9", "nine"), "utf-8", 0, "line 2: input is 'nine'"),
        (LIST + "a,b\n", "utf-8", 0, "line 4: there are 2 cells"),
        (HEADER, "utf-8", 2, "lists no problem"),
    ],
)
def test_a_bad_file_names_its_fault(command, listed, text, encoding, status, message):
    result = command("list", listed(text, encoding))
    assert result.exit_code == status and message in result.stderr


def test_memory_does_not_grow_with_the_log(listed):
    file = listed("".join(f"{i} {LOGGED.format('LogCmdConvolution')}{LINE} -n {1 + i % 9}\n" for i in range(20_000)))
    tracemalloc.start()
    counts = listing.read(file, pytest.fail)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(counts) == 9 and sum(count["forward"] for count in counts.values()) == 20_000
    assert peak < file.stat().st_size / 10


VALUES = st.sampled_from(
    ["0", "1", "2", "3", "-1", "7", "x", "", "2x3x4x5", "1x1x1x1,0x0x0x0", "NHWC", "same", "trans"]
)
FLAGS = st.sampled_from(
    [f"-{f.short}" for f in miopen_flags.CONV + miopen_flags.POOL + miopen_flags.TENSOR_OP + miopen_flags.FUSION]
)
NUMBERS = st.lists(st.sampled_from(["0", "1", "1", "1", "2", "3", "-1", "all", "--length", "--avg"]), max_size=26)


@settings(max_examples=1500, derandomize=True, database=None, deadline=None)
@given(st.sampled_from([*miopen.BASES, *ck.OPERATIONS]), st.lists(st.tuples(FLAGS, VALUES), max_size=3), NUMBERS)
def test_any_line_gives_a_sound_case_or_a_message(operation, pairs, numbers):
    try:
        if operation in miopen.BASES:
            case = miopen.parse(operation, [word for pair in pairs for word in pair]).case
        else:
            case = ck.parse(operation, numbers).case
    except ValueError as error:
        assert any(word in str(error) for word in ("expected", "flag", "no layout", "only a maximum"))
    else:
        assert min(case.output) >= 1 and json.dumps(case.record())


SEEDED = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def read_bytes(data, folder):
    """The counts, and the faults that were reported."""
    (path := folder.getbasetemp() / "drawn").write_bytes(data)
    faults = []
    return listing.read(path, faults.append), faults


@SEEDED
@given(
    st.sampled_from([LIST, f"MIOpenDriver {LINE}\n{TAIL}\n", f"ckProfiler grouped_conv_fwd 1 1 0 1 1 0 1 {TAIL}\n"]),
    st.lists(st.tuples(st.integers(0, 170), st.integers(0, 4), VALUES.map(str.encode) | st.binary()), max_size=4),
)
def test_a_damaged_file_gives_sound_cases_or_a_message(tmp_path_factory, text, edits):
    data = bytearray(text.encode())
    for start, length, new in edits:
        data[start : start + length] = new
    try:
        counts, faults = read_bytes(data, tmp_path_factory)
    except ValueError as error:
        assert type(error) is ValueError and "drawn" in str(error)
    else:
        assert all(case.checked() and json.dumps(case.record()) for case in counts)
        assert all("drawn, line " in fault or "more lines" in fault for fault in faults)


@SEEDED
@given(
    st.permutations(range(13)),
    st.text(st.characters(exclude_categories=("C", "Z"), exclude_characters="#\ufffd", include_characters=',"')),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_list_reads_the_same_however_it_is_written(tmp_path_factory, order, name, quoting, ending, encoding):
    rows, text = [line.split(",") for line in LIST.splitlines()], io.StringIO()
    rows[1][1] = name
    csv.writer(text, quoting=quoting, lineterminator=ending).writerows([row[i] for i in order] for row in rows)
    counts, faults = read_bytes(text.getvalue().encode(encoding), tmp_path_factory)
    assert (counts, faults) == read_bytes(LIST.encode(), tmp_path_factory) and next(iter(counts)).name == name


@SEEDED
@given(st.text("0123456789/ -+_²", max_size=16))
def test_a_shard_is_a_part_of_the_whole_or_is_refused(text):
    try:
        part, parts = parse_shard(text)
    except ValueError as error:
        assert "expected" in str(error)
    else:
        assert 0 <= part < parts


@pytest.mark.parametrize("start", [f"MIOpenDriver {LINE}", TAIL, LIST.splitlines()[1]])
def test_a_line_past_the_limit_is_refused_and_the_next_is_read(start, command):
    lead, following = (HEADER, LIST.splitlines()[2]) if "," in start else ("", LINE)
    result = command("list", "-", input=f"{lead}{start}{' ' * 10**6}9\n{following}\n")
    assert "longer than 65,536 characters" in result.stderr and len(result.stdout.splitlines()) == 1
