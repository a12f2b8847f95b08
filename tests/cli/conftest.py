import pytest

pytest.register_assert_rewrite("runs")


@pytest.fixture
def lab(tmp_path):
    from runs import Lab

    lab = Lab(tmp_path)
    yield lab
    for launch in lab.launches:
        launch.kill()
