import sys
from functools import cache
from importlib import import_module

import pytest
import transformers
from transformers.utils import is_torchvision_available

from tests.images import models


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    with pytest.MonkeyPatch.context() as patch:
        if not is_torchvision_available():  # Pixtral's processor needs one function, which its Pillow twin has too.
            family = "transformers.models.pixtral"
            twin = import_module(f"{family}.image_processing_pil_pixtral")
            patch.setitem(sys.modules, f"{family}.image_processing_pixtral", twin)
            processor = import_module(f"{family}.processing_pixtral").PixtralProcessor
            patch.setitem(transformers.PROCESSOR_MAPPING._extra_content, transformers.Mistral3Config, processor)
        yield cache(lambda family: models.build(tmp_path_factory.mktemp(family), family))
