from functools import cache

import pytest
import tiny
from reference_model import ReferenceModel, memoize_baseline_runs


@pytest.fixture(scope="session")
def get_model_and_reference(get_model_and_reference):
    """Override the fixture with reference models that memoize baseline runs. Tests must not add module hooks."""
    get_reference = cache(lambda family: memoize_baseline_runs(ReferenceModel(tiny.build_hugging_face_model(family))))
    return lambda family="gpt2": (get_model_and_reference(family)[0], get_reference(family))
