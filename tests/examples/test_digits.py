import re

import digits
import pytest


@pytest.mark.exhaustive
def test_training_reaches_95_percent_on_held_out_digits(capsys):
    digits.main([])
    output = capsys.readouterr().out
    assert float(re.search(r"450 held-out digits: ([\d.]+)%", output)[1]) >= 95
