"""Logs and lists as people keep them give what the clean file gives, or a message."""

import json
import textwrap

import pytest

SIZES = "-n 128 -c 64 -H 112 -W 112 -k 256 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -l 1 -j 1"
FIRST = f"convfp16 {SIZES} --in_layout NHWC --fil_layout NHWC --out_layout NHWC -m conv -g 32 -F 1 -t 1"
SECOND = "poolfp16 -M 0 --input 128x64x112x112,802816x12544x112x1 -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1 -t 1"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
FOUND = LOGGED.replace("LogCmd", "LogCmdFind")
LOG = [LOGGED + FIRST, FOUND + FIRST.replace("-F 1", "-F 2"), "epoch 1", LOGGED + SECOND]
TAIL = "2 2 128 256 192 3 3 71 71 2 2 1 1 1 1 1 1"
HEADER = "family,name,dtype,n,c,k,groups,input,filter,stride,dilation,pad_left,pad_right"
ROW = "dense,a,fp16,64,1024,2000,1,3000,3,1,1,1,0"


@pytest.fixture
def read(command):
    def problems_and_notes(*lines):
        result = command("list", input="\n".join(lines) + "\n")
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return problems_and_notes


def test_what_list_prints_is_read_back(read):
    fused = "CBAInferfp16 -n 2 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -J 4 -m 7 -A 6"
    others = [TAIL, fused, "tensorop -n 2 -c 3 -H 4 -W 5 -o 2", "conv -m trans -u 2 -v 2 -Y 1 -b 1"]
    problems, notes = read(*LOG, *others)
    assert len(problems) == 6 and not notes
    assert read(*map(json.dumps, problems)) == (problems, "")
    assert read(HEADER, ROW, *(json.dumps(each, sort_keys=True) for each in problems))[0][1:] == problems


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: line[:60], "cut short"),
        (lambda line: line.replace('"n": 128', '"n": "128"'), "n is"),
        (lambda line: line.replace('"k": 256, ', ""), "k is missing"),
        (lambda line: line.replace('"bias"', '"biased"'), "'biased' is not a key"),
        (lambda line: line.replace("[3, 3]", "[3]"), "filter has 1 entries"),
        (lambda line: line.replace('"forward": 1', '"forward": -1'), "count of forward"),
    ],
)
def test_a_damaged_line_of_json_is_reported(change, cause, read):
    line = json.dumps(read(FIRST)[0][0])
    problems, notes = read(line, change(line))
    assert problems == read(FIRST)[0] and "line 2" in notes and cause in notes


def counts(found):
    return [problem["count"]["forward"] for problem in found[0]], found[1]


@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.parametrize("prefix", [LOGGED, "140231 " + LOGGED, "./MIOpenDriver ", ""])
def test_counts_of_uniq(read, width, prefix):
    lines = [f"{1234567:{width}} {prefix}{FIRST}", f"{25:{width}} {prefix}{SECOND}", f"{3:{width}} {TAIL}"]
    assert counts(read(*lines)) == ([1234567, 25, 3], "")


@pytest.mark.parametrize("prefix", ["250 ", "1402311 ", "  501  ", "     7\t", "12:", "[3] ", "    140231 "])
def test_other_numbers_in_front_are_no_counts(read, prefix):
    assert counts(read(prefix + LOGGED + FIRST, prefix + LOGGED + FIRST)) == ([2], "")


def test_a_number_that_may_be_a_count_gets_one_note(read):
    for lines in ([f"250 MIOpenDriver {FIRST}"], [f"250 {LOGGED}{FIRST}", f"      2 {LOGGED}{SECOND}"]):
        found, notes = counts(read(*lines))
        assert (
            found[0] == 1 and notes.startswith("standard input, line 1: 250 is not padded") and notes.count("\n") == 1
        )


@pytest.mark.parametrize("width", range(40, 160))
def test_a_log_that_a_terminal_has_wrapped(read, width):
    cut = [line[i : i + width] for line in LOG for i in range(0, len(line), width)]
    by_words = [part for line in LOG for part in textwrap.wrap(line, width, break_on_hyphens=False)]
    assert read(*cut) == read(*map(str.strip, cut)) == read(*by_words) == read(*LOG)


@pytest.mark.parametrize("width", range(30, 90))
def test_wrapped_lines_of_composable_kernel_are_never_misread(read, width):
    lines = [f"./ckProfiler grouped_conv_fwd 1 1 0 1 1 0 1 {TAIL}"]
    lines.append("./ckProfiler max_pool2d_fwd 0 1 1 0 1 1 --length 2 64 112 112 --wsize 3 3 --pad2 0 1")
    for line in lines:
        found, notes = read(*(line[i : i + width].strip() for i in range(0, len(line), width)))
        assert (found, notes) == read(line) or (not found and "line 1: " in notes)


@pytest.mark.parametrize(
    "text",
    [
        *(f"MIOpenDriver {FIRST}{joint}./bin/MIOpenDriver {SECOND}" for joint in (" && ", ";", " || ", " & ", " ")),
        f"{FIRST} > a.log 2>&1; {SECOND} | tee b.log",
        f"{LOGGED}{FIRST}{LOGGED}{SECOND}",
        f"17 {LOGGED}{FIRST} 18 {LOGGED}{SECOND}",
        f'"MIOpenDriver {FIRST}","./MIOpenDriver {SECOND}",3',
        f"(MIOpenDriver {FIRST}) && echo $(MIOpenDriver {SECOND}) # MIOpenDriver conv -n 1",
        f"\ufeffMIOpenDriver {FIRST}\n\ufeff{SECOND}",
        f"{FIRST}\ufeff{SECOND}",
        f"convforge miopen {FIRST}\nmake -j 8\n\x1b[01;31m\x1b[KMIOpenDriver\x1b[m\x1b[K {SECOND}",
        f"grep 'MIOpenDriver conv' all.log\n{FIRST.replace(' -g', ' 2>/dev/null -g')}\n{SECOND}",
        *(
            " ".join(quote.format(word) for word in f"MIOpenDriver {FIRST}".split()) + f"\n{SECOND}"
            for quote in ("'{}'", '"{}"', '"{}",', '\\"{}\\"')
        ),
        f"""MIOpenDriver {FIRST.replace("-u 2", '"-u 2"')} -'#' 1 -\\$ 0 -d "my file"\n{SECOND}""",
        f""""MIOpenDriver {FIRST.replace("-u", '""-u""')}"\n{SECOND}""",
        *(
            f"MIOpenDriver {FIRST}".replace(" ", joint) + f"\n{SECOND}"
            for joint in (" \\\n  ", " \\ \r\n", "\\\n ", " ^\n", " `\n", " \\\n> ")
        ),
    ],
    ids=lambda text: "",
)
def test_commands_as_shells_and_scripts_have_them(read, text):
    assert read(text) == read(FIRST, SECOND)


def test_operations_that_do_not_run_get_one_summary(read):
    found, notes = read(FIRST, *["MIOpenDriver softmaxfp16 -n 8", "ckProfiler gemm 1 1", LOGGED + " -n 8 -c 4"] * 100)
    assert len(found) == 1 and notes.count("\n") == 1 and "100 of softmaxfp16, 100 of gemm, 100 of none" in notes


def test_a_fault_that_repeats_is_summed_up(read):
    notes = read(FIRST, *["conv -Z 1 -L 4"] * 100)[1].splitlines()
    assert len(notes) == 6 and "95 more lines" in notes[-1]


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER.replace(",", "\t"), ROW.replace(",", "\t")],
        ["sep=;", HEADER.replace(",", ";"), "dense;a;fp16;64,00;1.024;2 000;1;3000;3;1;1;1;0,0"],
        ["," + HEADER.replace("pad_", "Pad "), '0,dense,a,fp16,64.0,"1,024","2,000",1.000,"3,000",3,1,1,1,0.0'],
        [HEADER, "dense,a,fp16,6.4E+01,1.024e3,2000,1.00e+00,3000,3,1,1,1,0E+00"],
        [*["title"] * 30, HEADER + ",notes", ROW + ',"MIOpenDriver conv -n 1\nand more"'],
    ],
)
def test_lists_as_spreadsheets_save_them(read, lines):
    assert read(*lines) == read(HEADER, ROW)


def test_lists_and_logs_joined_into_one_file(read):
    backward = [";".join(line.split(",")[::-1]) for line in (HEADER, ROW)]
    found = read("\ufeff" + FIRST, "\ufeff" + HEADER, ROW, "\ufeff" + backward[0], backward[1], SECOND)
    assert counts(found) == ([1, 2, 1], "")
