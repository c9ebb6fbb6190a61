"""Imports torchao without the warnings that it logs about GPU kernels we never use."""

import importlib
import logging

_level = logging.root.manager.disable
logging.disable(logging.WARNING)
try:
    importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
finally:
    logging.disable(_level)
