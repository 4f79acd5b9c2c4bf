import pytest


@pytest.fixture(params=["bfgs", "lbfgs", "newton"])
def method(request):
    return request.param
