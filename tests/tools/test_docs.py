import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_on_the_device(code):
    with torch.tpu.set_eager_mode("strict"):
        exec(code, {})
    assert torch.tpu.stats().host_fallbacks == {}
