import pytest

import inputfns as ifn
from inputfns.compat.hparams import HParams


def new():
    return HParams(rate=0.5, layers=[8, 4], name="a", is_deep=False, steps=3)


def test_text_and_json_keep_each_type():
    found = new().parse("rate=1, layers=[1, 2,3],layers[1]=7,name=b c,is_deep=True")
    assert found.values() == {
        "rate": 1,
        "layers": [1, 7, 3],
        "name": "b c",
        "is_deep": True,
        "steps": 3,
    }
    assert type(found.rate) is float
    assert new().parse_json(found.to_json()).values() == found.values()


@pytest.mark.parametrize(
    "text", ["steps=1.5", "layers=3", "rate=[1]", "is_deep=2", "step=1", "rate", "rate=1,rate=2"]
)
def test_a_value_that_does_not_fit_is_refused(text):
    with pytest.raises(ifn.InputError):
        new().parse(text)


@pytest.mark.parametrize("values", [{"steps": 1.5}, {"steps": True}, {"is_deep": 1}, {"name": 1}])
def test_so_is_one_from_a_dict(values):
    with pytest.raises(ifn.InputError, match="cannot hold"):
        new().override_from_dict(values)
