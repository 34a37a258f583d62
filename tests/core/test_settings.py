import asyncio
import threading

import pytest

import bigsafe
from bigsafe import settings


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": " Strict "}, {"mode": "strict"}),
        ({"limit": 4096}, {"limit": 4096}),
        ({"limit": "2**20"}, {"limit": 2**20}),
        ({"limit": " 2 ^ 31 - 1 "}, {"limit": 2**31 - 1}),
        ({"limit": "1_000"}, {"limit": 1000}),
        ({"allow": " aten.sort , cupy.*,"}, {"allow": ("aten.sort", "cupy.*")}),
        ({"allow": ["aten::mm", "*"]}, {"allow": ("aten.mm", "*")}),
    ],
)
def test_values_are_parsed_and_normalized(options, expected):
    with bigsafe.override(**options):
        assert settings.get_settings() == settings.Settings(**expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "stirct"}, "repair, strict, report, off"),
        *[({"limit": v}, "4096 or 2") for v in (0, -1, 2**31, 1.5, True, "big", "9**99", "1,000")],
        *[({"allow": v}, "aten.sort, onnx.Conv") for v in ("sort", "aten.mm aten.bmm", 3)],
    ],
)
def test_bad_values_list_the_valid_ones(options, message):
    with pytest.raises(ValueError, match=message):
        bigsafe.configure(**options)
    assert settings.get_settings() == settings.Settings()


def test_environment(python):
    script = "import bigsafe; print(*bigsafe.status()[:3])"
    result = python(script, BIGSAFE_MODE="REPORT", BIGSAFE_LIMIT="2**12", BIGSAFE_ALLOW="onnx.*")
    assert result.stdout == "report 4096 ('onnx.*',)\n"
    assert python(script, BIGSAFE_MODE="", BIGSAFE_LIMIT=" ").stdout == "repair 2147483647 ()\n"
    error = python(script, check=False, BIGSAFE_MODE="on").stderr
    assert "BIGSAFE_MODE 'on': valid modes are repair, strict, report, off" in error


def test_overrides_nest_and_inherit_process_settings(monkeypatch):
    monkeypatch.setattr(settings, "_process_settings", settings.get_settings())
    with bigsafe.override(mode="strict"):
        with bigsafe.override(limit=9):
            bigsafe.configure(allow="aten.mm", limit=100)
            assert settings.get_settings() == ("strict", 9, ("aten.mm",))
        assert settings.get_settings() == ("strict", 100, ("aten.mm",))
    assert settings.get_settings().mode == "repair"


def test_override_stays_in_its_thread():
    modes = []
    with bigsafe.override(mode="off"):
        thread = threading.Thread(target=lambda: modes.append(settings.get_settings().mode))
        thread.start()
        thread.join()
    assert modes == ["repair"]


def test_override_stays_in_its_task():
    async def read_limit(limit):
        with bigsafe.override(limit=limit):
            await asyncio.sleep(0)
            return settings.get_settings().limit

    async def run_tasks():
        return await asyncio.gather(read_limit(1), read_limit(2))

    assert asyncio.run(run_tasks()) == [1, 2]


def test_allow_ignores_case():
    assert settings.Settings(allow=("ONNX.conv*",)).allows(["onnx.ConvTranspose"])
    assert not settings.Settings(allow=("onnx.Conv",)).allows(["onnx.ConvTranspose"])
