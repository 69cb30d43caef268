import importlib
import os

import pytest


def need(module):
    """An extra that a user may lack, and that CI must have."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)
