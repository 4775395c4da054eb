import json

import pytest
import torch

from portable_fusions.cli import main


@pytest.fixture
def run(capsys):
    def run(*argv, status=0):
        assert main(argv) == status
        output = capsys.readouterr()
        if "--json" in argv:
            return json.loads(output.out)
        return output.err if status == 2 else output.out

    yield run
    torch.set_default_dtype(torch.float32)  # diffusers leaves its own set when a load fails
