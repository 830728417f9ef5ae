import pytest


@pytest.fixture(params=["web", "opencv", "openvino"])
def target(request):
    """Each target that runs in a child process."""
    if request.param == "web":
        request.getfixturevalue("web")
    return request.param


@pytest.fixture(autouse=True)
def untimed(brief_timing):
    """No test here reads the times."""
