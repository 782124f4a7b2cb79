"""`hal.compile`, `hal.load` and `hal.check`, and what they return."""

from hal.frontend.library import set_model_library
from hal.integrations.transformers.conventions import Transformers

set_model_library(Transformers())
