import pytest

from . import contract
from .zoo import ZOO


@pytest.mark.parametrize(("specimen", "check"), contract.cases(ZOO))
def test_the_laws_hold(specimen, check, tmp_path):
    contract.run(specimen, check, tmp_path)
