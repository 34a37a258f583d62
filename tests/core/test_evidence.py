"""Which calls the shipped records and users' evidence files verify."""

import json

import pytest

from bigsafe import evidence, policy
from bigsafe.evidence.records import Record
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.limits import FLOAT32_GRID
from bigsafe.settings import Settings

ABOVE_2_31 = 2**31 + 2**20


def make_call(
    op="onnx.Made",
    version="2.0",
    element_count=ABOVE_2_31,
    row_length=128,
    itemsize=2,
    stride_factor=1,
    device="cuda",
):
    x = Operand(
        "x",
        (element_count // row_length, row_length),
        (row_length * stride_factor, 1),
        itemsize,
        ("-2", None),
    )
    return Call(op, Target("onnxruntime", version, device), (x,), (x.to_contiguous(),))


@pytest.fixture
def user_records(monkeypatch):
    def set_records(*entries):
        monkeypatch.setattr(
            evidence.lookup, "_user_records", [Record(*e, "a test") for e in entries]
        )

    evidence.lookup._load_records.cache_clear()
    evidence.look_up_evidence.cache_clear()
    yield set_records
    evidence.lookup._load_records.cache_clear()
    evidence.look_up_evidence.cache_clear()


@pytest.mark.parametrize(
    ("overrides", "is_verified"),
    [
        ({}, True),
        ({"version": "2.10.1+local"}, True),
        ({"element_count": 2**32 - 128, "row_length": 512}, True),
        ({"element_count": 2**32}, False),
        ({"version": "1.9"}, False),
        ({"row_length": 2048}, False),
        ({"itemsize": 4}, False),
        ({"stride_factor": 2}, False),
        ({"device": "rocm"}, False),
    ],
)
def test_passing_record_applies_to_its_call_class_and_later_versions(
    user_records, overrides, is_verified
):
    user_records((make_call(), "right"))
    assert (policy.find_hazards([make_call(**overrides)], Settings()) == []) == is_verified


def test_lowered_limit_ignores_evidence(user_records):
    user_records((make_call(), "right"))
    assert policy.find_hazards([make_call()], Settings(limit=2**30))


def test_known_bug_applies_until_a_fix_is_measured(user_records):
    user_records(
        (make_call(version="1.0"), "right"),
        (make_call(), "crash"),
        (make_call(version="3.0"), "right"),
    )
    matches = [
        evidence.look_up_evidence(make_call(version=v)) for v in ("1.5", "2.0", "2.9", "3.0")
    ]
    assert [match.is_verified for match in matches] == [True, False, False, True]
    assert [bool(match.known_bug) for match in matches] == [False, True, True, False]


def test_known_bug_in_another_call_class_repairs_but_does_not_refuse(user_records):
    user_records((make_call(), "right"), (make_call(row_length=2**18), "silent"))
    repair = policy.Repair("chunked", list)
    assert policy.check_calls([make_call()], Settings(), lambda: repair) is repair
    assert policy.check_calls([make_call()], Settings(), lambda: None) is None


def test_failing_search_for_a_repair_ends_in_a_refusal(caplog):
    with pytest.raises(OverflowError):
        policy.check_calls([make_call()], Settings(), lambda: 1 / 0)
    assert "ZeroDivisionError" in caplog.text


def test_shipped_softmax_results():
    def look_up_softmax(version, **options):
        return evidence.look_up_evidence(make_call("onnx.Softmax", version, **options))

    assert not look_up_softmax("1.27.0").is_verified
    assert look_up_softmax("1.27.0").known_bug.verdict == "crash"
    assert look_up_softmax("1.27.0", row_length=2048).is_verified
    assert look_up_softmax("1.32.0").is_verified
    assert "32299" in look_up_softmax("1.22.1", device="rocm").known_bug.source


def test_no_shipped_failure_is_verified():
    for record in evidence.records.read_shipped_records():
        assert record.source.startswith(("bigsafe probe on ", "https://"))
        if record.verdict in evidence.records.FAILURE_VERDICTS:
            assert not evidence.look_up_evidence(record.call).is_verified, record


@pytest.mark.parametrize(("element_count", "is_flagged"), [(2**24 + 1, True), (2**24 + 2, False)])
def test_float32_grid_is_exact_about_what_it_flags(element_count, is_flagged):
    clip = make_call("onnx.Clip", "1.32.0", element_count, row_length=1)._replace(
        limits=(FLOAT32_GRID,)
    )
    assert bool(policy.find_hazards([clip], Settings())) == is_flagged


FORMAT_1 = (
    '{"format":1,"op":"onnx.Made","library":"onnxruntime","version":"2.0","device":"cuda",'
    '"verdict":"right","source":"a test","case":"","detail":"","seconds":0,"guarded":false,'
    '"variant":"","inputs":[["x",[16785408,128],[128,1],2,["-2",null]]],'
    '"outputs":[["x",[16785408,128],[128,1],2,["-2",null]]]}'
)


def test_format_1():
    assert Record.from_json(FORMAT_1) == Record(make_call(), "right", "a test")
    assert json.loads(Record(make_call(), "right", "a test").to_json()) == json.loads(FORMAT_1)


@pytest.mark.parametrize(("guarded", "is_verified"), [("false", "True"), ("true", "False")])
def test_users_file_is_used_unless_it_was_measured_guarded(python, tmp_path, guarded, is_verified):
    path = tmp_path / "mesuré ici.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + FORMAT_1.replace("false", guarded).encode() + b"\r\n\r\n")
    script = f"""
        from bigsafe import evidence
        print(evidence.look_up_evidence(evidence.records.Record.from_json({FORMAT_1!r}).call).is_verified)
    """
    assert python(script, BIGSAFE_EVIDENCE=str(path)).stdout.strip() == is_verified


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (f"{FORMAT_1}\n[1, 2]", "line 2, is not evidence"),
        (FORMAT_1.replace('"format":1', '"format":9'), "needs a newer bigsafe"),
        (FORMAT_1.replace('"2.0"', "2.0"), "version must be of type str, not 2.0"),
        (FORMAT_1.replace("false", '"false"'), "guarded must be of type bool"),
        (FORMAT_1.replace("16785408", '"print(1)"'), "shape of 'x' must be of type int"),
        (FORMAT_1.replace("[128,1]", "[1]"), "a size, stride and label per axis"),
    ],
)
def test_bad_file_fails_the_import_and_names_the_cause(python, tmp_path, content, message):
    path = tmp_path / "evidence.jsonl"
    if content:
        path.write_text(content)
    error = python("import bigsafe", check=False, BIGSAFE_EVIDENCE=str(path)).stderr
    assert "BIGSAFE_EVIDENCE" in error
    assert message in error
