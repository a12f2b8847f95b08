"""scripts/check-skips, on what real runs of CTest and pytest report."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-skips"
PASSES = "def test_passes(): assert True\n"
# What version 3 prints. Debian 12 has version 2, which cannot skip.
CATCH2_SKIP = "a_test.cpp:7: SKIPPED:\nexplicitly with message:\n  no moon\n"


def check(folder, python=PASSES, printed="", cpp="", properties="LABELS any", allowed="", strict=True):
    """Of a suite with the one test `moon`."""
    (folder / "test_moon.py").write_text(f"import pytest\n{python}\n")
    (folder / "printed").write_text(printed)
    (folder / "a_test.cpp").write_text(cpp)
    (folder / "may-skip.txt").write_text(allowed)
    (folder / "CTestTestfile.cmake").write_text(
        f'add_test(moon sh -c "cat printed && {sys.executable} -m pytest -q -rs test_moon.py")\n'
        f"set_tests_properties(moon PROPERTIES SKIP_RETURN_CODE 5 {properties})\n"
    )
    subprocess.run(["ctest", "--output-junit", folder / "results.xml"], cwd=folder, check=True)
    command = [sys.executable, SCRIPT, folder / "results.xml", "--tests", folder, *(["--strict"] if strict else [])]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    "suite, said",
    [
        ({"python": PASSES + "def test_skips(): pytest.skip('no moon')"}, "moon: no moon (test_moon.py:3)"),
        ({"python": "pytest.importorskip('no_moon')"}, "moon: could not import 'no_moon'"),
        ({"python": "def test_fails(): pytest.xfail()"}, "moon: 1 xfailed"),
        ({"python": ""}, "moon: CTest did not run it"),
        ({"properties": "DISABLED ON"}, "moon: CTest did not run it"),
        ({"printed": CATCH2_SKIP}, "moon: no moon (a_test.cpp:7)"),
        ({"printed": "No test cases matched '[moon]'\nNo tests ran\n"}, "moon: No tests ran"),
        ({"cpp": 'TEST_CASE("moon", "[sky][.]") {}'}, "a_test.cpp: a test is tagged [.]"),
    ],
)
def test_each_way_to_skip_fails(tmp_path, suite, said):
    status, output = check(tmp_path, **suite)
    assert status == 1 and f"Skipped in {said}" in output


def test_the_list_allows_only_its_own_reason_in_its_own_test(tmp_path):
    assert check(tmp_path, printed=CATCH2_SKIP, allowed="mo* | no moon | It is day.") == (0, "")
    assert (
        check(tmp_path, printed=CATCH2_SKIP, allowed="sun | no moon | It is day.\nmoon | no sun | It is night.")[0] == 1
    )


def test_outside_ci_a_skip_is_only_named(tmp_path):
    assert check(tmp_path, printed=CATCH2_SKIP, strict=False) == (0, "Skipped in moon: no moon (a_test.cpp:7)\n")
